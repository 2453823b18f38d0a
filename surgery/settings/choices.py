"""The values of the settings that have a fixed choice."""

from typing import Literal

EngineName = Literal["vllm", "llama.cpp", "transformers"]
Method = Literal["mean", "first", "random", "fit"]
Sink = Literal["fitted", "first", "constant", "logit", "none"]
Mixer = Literal["gated-delta", "plain"]
Objective = Literal["distill", "lm"]
Trained = Literal["attention", "all", "lora"]
Tracker = Literal["tensorboard", "wandb"]
StoredDtype = Literal["float32", "bfloat16", "float16"]
Dtype = Literal["auto", StoredDtype]
TrainingDtype = Literal["auto", "float32", "bfloat16"]  # float16 would need loss scaling
CacheDtype = Literal["fp8", "int8_per_token_head", "int4_per_token_head", "q8_0", "f8_e4m3", "q4_0"]
