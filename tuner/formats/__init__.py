"""Winners to files and back: export, import and audit."""

FORMATS = ("tuned_fmoe", "router", "vllm", "trials")

# Writers as "module:function", by format, or by format and backend where one has its own.
WRITERS = {
    "tuned_fmoe": "moetune.tuner.formats.tuned_csv:write_fmoe",
    "tuned_fmoe aiter": "moetune.tuner.formats.aiter_export:write",
    "router": "moetune.tuner.formats.tuned_csv:write_router",
    "vllm": "moetune.tuner.formats.vllm:write",
}
