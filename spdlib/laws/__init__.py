"""Laws that every head obeys, a user's own included. `spdlib check` and the test suite run them."""

import warnings

import torch

from spdlib.heads import create_head
from spdlib.laws import derivatives, inputs, numerics
from spdlib.laws.tools import WIDTH, Law

LAWS: list[Law] = [*inputs.LAWS, *numerics.LAWS, *derivatives.LAWS]


def check(head: str) -> bool:
    """Print a line for each law, and return whether they all hold. `head` may name a file."""
    failures = 0
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch's forward mode uses it.
        create_head(head, WIDTH, dim=None)  # A head that can't be built is an error, said once.
        for law in LAWS:
            torch.manual_seed(0)
            try:
                reason = law(head)
                verdict = "ok" if reason is None else "skipped"
            except Exception as error:  # A user's head may raise anything.
                kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                verdict, reason = "FAILED", kind + str(error).strip().partition("\n")[0]
                failures += 1
            print(f"{verdict:8}{law.__doc__}" + (f"\n{'':8}{reason}" if reason else ""), flush=True)
    print(
        f"{head} breaks {failures} of {len(LAWS)} laws." if failures else f"{head} breaks no law."
    )
    return not failures
