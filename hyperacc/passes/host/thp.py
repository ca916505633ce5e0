"""`thp`: transparent huge pages for this process."""

import os

from hyperacc.hardware import heap
from hyperacc.passes.base import Declined, Pass
from hyperacc.runtime.log import logger

_TORCH_SWITCH = "THP_MEM_ALLOC_ENABLE"


class HugePages(Pass):
    def declines(self, target: object) -> str | None:
        mode = heap.huge_page_mode()
        if mode is None:
            return "this system has no transparent huge pages"
        if mode == "always" and self.auto:
            return "the host already uses huge pages everywhere"
        if mode == "never" and self.auto:
            return "the host says `never`; set thp=True to try changing that"
        if heap.huge_pages_forbidden():
            return "huge pages are disabled for this process"
        return heap.foreign_allocator() if mode != "always" else None

    def apply(self, target: object) -> None:
        if heap.huge_page_mode() == "always":
            self.outcome.note("the host already uses huge pages everywhere")
            self.outcome.done = True
            return
        if heap.huge_page_mode() == "never":
            self._switch_host()
        self.edits.on_undo(lambda: heap.advise_heap(huge=False))
        if not heap.advise_heap(huge=True):
            raise Declined("the kernel refused to use huge pages for the heap")
        if not self.auto and _TORCH_SWITCH not in os.environ:
            # Reaches large tensors outside the heap, but also pads every small one to a page.
            self.edits.set_variable(_TORCH_SWITCH, "1")
            self.irreversible(f"thp: torch keeps {_TORCH_SWITCH} if it has made no tensor before")
        self.outcome.note("huge pages for the heap")
        self.outcome.done = True

    def _switch_host(self) -> None:
        switch = heap.huge_page_switch()
        try:
            switch.write_text("madvise")
        except OSError as error:
            reason = f"the host says `never`, and {switch} cannot be changed ({error.strerror})"
            logger.warning("[thp] %s", reason)
            raise Declined(reason) from None
        self.edits.on_undo(lambda: switch.write_text("never"))
        self.outcome.note("switched the host from `never` to `madvise`")

    def after_step(self) -> None:
        heap.renew_advice()


PASS = HugePages
