"""The rules for ONNX's operators, one file to a family. Importing them fills the registry."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
