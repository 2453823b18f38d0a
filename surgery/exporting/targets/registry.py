"""The export targets, by the model_type that each writes."""

from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.bigcode import BigCode
from surgery.exporting.targets.deepseek import DeepSeek
from surgery.exporting.targets.phi import Phi
from surgery.exporting.targets.qwen import Qwen
from surgery.exporting.targets.windows import Granite, Mellum, Ministral, Qwen2Windows

TARGETS: dict[str, type[ExportTarget]] = {
    each.model_type: each for each in (Ministral, Qwen2Windows, Mellum, Granite, Qwen, DeepSeek, Phi, BigCode)
}
