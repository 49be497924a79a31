"""Tells whether unpickling a file would run something."""

import re
import sys
from typing import Any

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import allowed
from trojscan.loading.allowed import Trust
from trojscan.loading.pickles import Global, Reader, Record

# Calling these only makes data. The reader builds tensors from some and leaves the others as inert records.
_DATA = re.compile(
    r"""collections\.(OrderedDict|defaultdict|Counter|deque)
    | builtins\.(set|frozenset|dict|list|tuple|int|long|float|complex|bool|str|unicode)
    | builtins\.(bytes|bytearray|slice|range|xrange|object|Ellipsis)
    | copyreg\._reconstructor | _codecs\.encode | functools\.partial | logging\.getLogger | random\.Random
    | argparse\.Namespace | types\.SimpleNamespace | pathlib\.(_local\.)?\w*Path | datetime\.\w+ | easydict\.EasyDict
    | decimal\.Decimal | fractions\.Fraction | uuid\.UUID | typing\.(Any|Dict|List|Optional|Tuple|Union)
    | numpy\.(dtype|ndarray|bool_?|(float|u?int)\d+|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))
    | numpy\.random\.(_pickle\.__\w+_ctor|_(mt19937|pcg64)\.[A-Z]\w+)
    | numpy\.random\.bit_generator\.(__pyx_unpickle_)?SeedSequence
    | torch\.(\w+Storage|cuda\.\w+Storage|Size|device|\w*Tensor|(_C\.)?Generator|torch_version\.TorchVersion)
    | torch\.(b?float\d\w*|q?u?int\d\w*|complex\d+|bool|per_(tensor|channel)_\w+|\w+_format|channels_last)
    | torch\.(storage\.(UntypedStorage|_load_from_bytes)|nn\.parameter\.Parameter|_tensor\._rebuild_from_type(_v2)?)
    | torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|device_tensor_from_(numpy|cpu_tensor))
    | torch\.(_utils\._rebuild_(qtensor|sparse_tensor|meta_tensor_no_storage)|serialization\._get_layout)
    | torch\.nn\.backends\.thnn\._get_thnn_function_backend
    | torch\.optim\.[a-z_]+\.[A-Z]\w+ | torchvision\.transforms\.(transforms|functional)\.[A-Z]\w+
    | timm\.(layers\.format\.Format|models\._?features\.FeatureInfo)
    | omegaconf\.(dictconfig|listconfig|base|nodes)\.[A-Z]\w+
    | (pytorch_lightning|lightning\.pytorch|lightning[._]fabric)\.utilities\.(parsing|data)\.AttributeDict
    """,
    re.VERBOSE,
)
# A file may mention these, or hold an instance of one, as long as it does not call them.
_INERT = re.compile(
    r"""torch\.(nn|optim|amp|cuda\.amp|utils\.data|ao|quantization|distributions)(\.\w+)*\._?[A-Z]\w+
    | torch\.(ScriptObject|nn\.(functional|init)\.[a-z]\w+|_C\._nn\.[a-z]\w+|_C\._VariableFunctionsClass)
    | torch\.(utils\.data\._utils\.collate|optim\.swa_utils|ao\.quantization\.quantize)\.\w+
    | (timm\.layers|torchmetrics)(\.\w+)+ | __main__\.\w+ | builtins\.(getattr|type|min|max)
    """,
    re.VERBOSE,
)
_ENUMERATION_HOMES = re.compile(
    r"""__main__ | transformers\.(trainer_utils|training_args|debug_utils|utils\.generic)
    | accelerate\.utils\.dataclasses | peft\.utils\.peft_types
    | (pytorch_lightning|lightning\.pytorch)\.(trainer\.states|utilities\.enums)""",
    re.VERBOSE,
)
_CLASS_NAME = re.compile(r"_*[A-Z]\w*(\._*[A-Z]\w*)*")
# What the classes that cloudpickle embeds are made of, and commonly mention.
_CODE_PARTS = re.compile(
    r"""cloudpickle\.[.\w]+ | builtins\.(property|classmethod|staticmethod|super|repr|getattr) | _thread\.get_ident
    | (dataclasses|typing|abc|math|enum)\.\w+ | types\.MappingProxyType | torch\.(?!load|save|hub|compile)[a-z]\w*""",
    re.VERBOSE,
)
# Almost anything can be reached through these, so only what is listed above passes.
_POWERFUL = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "commands",
    "popen2",
    "cPickle",
    "dill",
    "pip",
    "setuptools",
    "sympy",
}
_ALIASES = {"posix.system": " (os.system)", "nt.system": " (os.system)"}


def _hostile(what: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSAFE,
        f"The file would {what}; nothing was run. Treat it as hostile unless its author can save the weights alone.",
    )


def _calls(named: Global) -> UnscannableError:
    return _hostile(f"call {named}{_ALIASES.get(str(named), '')}, which is not on the allow-list")


def _is_enumeration(record: Record) -> bool:
    """A member is pickled as a call of its class with its value."""
    plain = len(record.args) == 1 and re.fullmatch(r"[\w.+-]{0,64}", _scalar(record.args[0]))
    return bool(plain and _CLASS_NAME.fullmatch(record.maker.name) and record.maker.package not in _POWERFUL)


def _scalar(value: Any) -> str:
    return str(value) if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1e18) else "?"


def _is_lookup(record: Record) -> bool:
    """A bound method or an enumeration's member, or `type(None)`. The result is never callable from the pickle."""
    if str(record.maker) == "builtins.type":
        return record.args == (None,)
    if str(record.maker) != "builtins.getattr" or len(record.args) != 2:
        return False
    owner, name = record.args
    is_instance = isinstance(owner, Record) and not owner.called
    is_class = isinstance(owner, Global) and _CLASS_NAME.fullmatch(owner.name)
    return bool(is_instance or is_class) and isinstance(name, str) and not name.startswith("__")


def _is_harmless_mention(named: Global) -> bool:
    if _DATA.fullmatch(str(named)) or allowed.activation_function(named):
        return True
    if "." in named.name:  # it follows attributes, perhaps into a module that the first one imports
        return bool(_CLASS_NAME.fullmatch(named.name)) and named.package not in _POWERFUL
    return bool(_INERT.fullmatch(str(named)) or (named.package not in _POWERFUL and _CLASS_NAME.fullmatch(named.name)))


def check(reader: Reader, trust: Trust) -> None:
    """Refuses a file that would run something, and one that might, unless the user trusts the code that it names."""
    code = {named for named in reader.globals if reader.embeds_code and _CODE_PARTS.fullmatch(str(named))}
    doubtful = []
    for named in reader.globals:
        if named not in code and not _is_harmless_mention(named):
            if named.package in _POWERFUL or "." in named.name:
                raise _calls(named)
            doubtful.append(named)
    if reader.replaced_methods:
        raise _hostile(f"replace the method {reader.replaced_methods[0]} of an object that it builds")
    for value in reader.called:
        if not isinstance(value, Global):
            raise _hostile("call an object that it builds")
        if not _DATA.fullmatch(str(value)):
            raise _calls(value)
    for record in reader.records:
        if record.called and not (record.maker in code or _DATA.fullmatch(str(record.maker)) or _is_lookup(record)):
            if not _is_enumeration(record):
                raise _calls(record.maker)
            if not _ENUMERATION_HOMES.fullmatch(record.maker.module):
                doubtful.append(record.maker)
        elif record.args and not record.called and record.maker.module != "__main__":
            doubtful += [] if _DATA.fullmatch(str(record.maker)) else [record.maker]  # its __new__ gets the arguments
    if code:
        return _check_embedded_code(reader, trust)
    for named in doubtful:
        if not trust.covers(named.module) and not (trust.architecture_module and allowed.trusted_object(named, trust)):
            raise UnscannableError(
                Cause.NEEDS_TRUST,
                f"The file refers to {named}, which loading it elsewhere might run; if you trust that code, "
                f"pass --trust-code --trust-module {named.module}.",
            )


def _check_embedded_code(reader: Reader, trust: Trust) -> None:
    """cloudpickle, MLflow's default, stores the classes of `__main__` as bytecode."""
    layers = [r.maker for r in reader.records if r.maker.module == "__main__" and r.is_layer]
    if not layers:
        raise _hostile("run Python code that cloudpickle embedded in it")
    if not trust.architecture_module:
        raise UnscannableError(
            Cause.NEEDS_TRUST,
            f"The file embeds the code of its class {layers[0].name}, which is never run; if you trust its author, "
            f"pass --trust-code and give that class's source as `architecture`, like path/to/net.py:{layers[0].name}.",
        )
