"""Break a pixel policy repeatably, measure the damage, and mend it.

The public names are those in `__init__.pyi`. Each is imported on first use, so `import allweather`
loads neither PyTorch nor MuJoCo.
"""

import lazy_loader as _lazy_loader

from allweather.core.triton import isolate_triton as _isolate_triton
from allweather.envs import registry as _registry

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_registry.register_ids(*_registry.SHIPPED)
_isolate_triton()
