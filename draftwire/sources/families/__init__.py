"""The model families that run natively. Each module here holds one, and lists its model types in `FAMILIES`."""

import importlib
import pkgutil

from draftwire.sources.family import Family

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

BY_MODEL_TYPE: dict[str, Family] = {family.model_type: family for module in _MODULES for family in module.FAMILIES}
BY_MULTIMODAL_TYPE = {family.nested_in: family for family in BY_MODEL_TYPE.values() if family.nested_in}
BY_GGUF_ARCHITECTURE: dict[str, list[Family]] = {}
for _family in BY_MODEL_TYPE.values():
    if _family.gguf:
        BY_GGUF_ARCHITECTURE.setdefault(_family.gguf.name, []).append(_family)
