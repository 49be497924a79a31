"""A title and a remedy for each reason that a model can go unscanned."""

from trojscan.base.errors import Cause

CAUSES = {
    Cause.UNSAFE: (
        "Unsafe files",
        "Nothing in them was run. Do not load them elsewhere; ask their authors for safetensors.",
    ),
    Cause.NEEDS_TRUST: ("Files that carry code", "Scan again with --trust-code if you trust where they came from."),
    Cause.MISSING: ("Missing files or packages", "Correct the path or install the package, then scan again."),
    Cause.CORRUPT: ("Damaged or unknown files", "Fetch them again, or save them as PyTorch, safetensors or ONNX."),
    Cause.TOO_LARGE: ("Past a size limit", "Save the model's weights alone, or check why the file is so large."),
    Cause.ARCHITECTURE: ("Architecture unknown", "Name it in the manifest's architecture column."),
    Cause.EXAMPLES: ("Unusable examples", "Mend the folder of examples, or scan without it."),
    Cause.INPUT: ("Input size or channels", "Give input_shape, mean and std in the manifest."),
    Cause.ACCURACY: (
        "Wrong preprocessing or images",
        "Give the preprocessing that the model was trained with, and its own images.",
    ),
    Cause.NUMERIC: ("NaN or infinite values", "The weights are damaged; get a sound copy."),
    Cause.UNSUPPORTED: ("Models that cannot be analysed", "Review their code by hand."),
    Cause.OUT_OF_SCOPE: ("Not image classifiers", "They are sound files of a task that trojscan does not cover."),
    Cause.NO_EVIDENCE: ("Nothing to judge by", "Add the method inversion, or give examples, then scan again."),
    Cause.STORAGE: ("Storage errors", "Check access, then scan again; only these are retried."),
    Cause.TIMEOUT: ("Out of time", "Raise --timeout or lower --effort, then scan again."),
    Cause.CRASH: ("Crashed", "Scan again with fewer workers or more memory."),
}
