"""The export targets, by the model_type that each writes."""

from surgery.engines import stock_forms as forms
from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.bigcode import BigCode
from surgery.exporting.targets.deepseek import DeepSeek
from surgery.exporting.targets.phi import Phi
from surgery.exporting.targets.qwen import Qwen
from surgery.exporting.targets.windows import Granite, Mellum, Qwen2Windows, Windowed

TARGETS: dict[str, type[ExportTarget]] = {
    forms.MINISTRAL: Windowed,
    forms.QWEN2: Qwen2Windows,
    forms.MELLUM: Mellum,
    forms.GRANITE: Granite,
    forms.QWEN: Qwen,
    forms.DEEPSEEK: DeepSeek,
    forms.PHI: Phi,
    forms.BIGCODE: BigCode,
}
