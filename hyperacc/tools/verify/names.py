"""What a figure's name says about it. Only whole words count, so `timestep_loss` and `beta` are no times."""

import functools
import re

#: hyperacc's own figures, and those of Lightning's monitor of the hardware.
_NOT_THE_JOBS = ("hyperacc/", "DeviceStatsMonitor")
_RESOURCES = re.compile(
    r"(run|wall|step|data|batch|epoch|iter)?times?|timing|timer|timestamp|clock|elapsed|duration|latency|eta"
    r"|secs?|seconds|msec|millis(econds)?|minutes|hours|throughput|speed(up)?|[fstqiw]ps"
    r"|[kmgtp]?flops?|mfu|hfu|(gpu|cpu|cuda|max)?mem(ory)?|v?ram|rss|alloc(ated)?|reserved|[kmg]i?b"
)
#: These are units only at the end of a name: `it/s` and `per_second`, but not `ms_ssim` or `second_stage`.
_UNITS = re.compile(
    r"(^| )(s|ms|us|ns|second|(per|s) (min|minute|hour|it|iter)|s step|[cg]pu (util\w*|percent))$"
)
_SHARES = re.compile(r"acc(uracy)?\d*|top\d*|err(or)?|precision|recall|percent|pct|correct|wer|cer|em")
_RESULTS = re.compile(
    r"loss(es)?|mae|r?mse|mape|l[12]|f1|r2|auc|auroc|m?ap|m?iou|ssim|psnr|bleu|nll|kl|ppl|perplexity|entropy"
    r"|rewards?|scores?|norm|corr"
)
_VALIDATION = re.compile(r"val|valid|validation|eval|evaluation|test|dev")


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


@functools.cache
def is_left_out(name: str) -> bool:
    """True for times, speeds and memory. The last telling word decides: `loss_time`, but not `time_loss`."""
    words = _words(name)
    if name.startswith(_NOT_THE_JOBS) or (len(words) > 1 and _UNITS.search(" ".join(words))):
        return True
    for word in reversed(words):
        if _RESOURCES.fullmatch(word):
            return True
        if _RESULTS.fullmatch(word) or (_SHARES.fullmatch(word) and word not in ("percent", "pct")):
            return False
    return False


@functools.cache
def is_validation(name: str) -> bool:
    return any(map(_VALIDATION.fullmatch, _words(name)))


def may_be_percent(name: str) -> bool:
    return any(map(_SHARES.fullmatch, _words(name)))
