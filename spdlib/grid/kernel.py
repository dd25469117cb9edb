"""Execute notebooks with papermill, in a kernel that can serve one after another."""

import logging
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jupytext
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from nbclient.exceptions import DeadKernelError

# It would warn of parameters, which the notebooks check better, and repeat the errors raised here.
logging.getLogger("papermill").setLevel(logging.CRITICAL)
# After Ctrl-C it would print a traceback for each of nbclient's tasks that was cut short.
logging.getLogger("asyncio").setLevel(logging.CRITICAL)

#: Undoes what a notebook may have changed for its whole process.
_RESET = """
import os, sys
if torch := sys.modules.get("torch"):
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
get_ipython().reset()
"""


class NotebookError(RuntimeError):
    """A notebook failed. The message is its error's, without the traceback."""


def plain(message: object) -> str:
    """An error's message, without the lines and tags that pydantic adds for programmers."""
    message = re.sub(r"\d+ validation errors? for \w+\n|\n *For further info.*", "", str(message))
    message = re.sub(r" \[type=.*\]|(?<=  )Value error, ", "", message)
    return re.sub(r"(?m)^([\w.]+)\n  (?=\S)", r"\1: ", message).strip()


class Kernel(KernelManager):
    """A kernel of this very Python that outlives a notebook, so that torch is imported once."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        super().__init__(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport_encryption="auto",
            # nbclient notices a dead kernel only through an asynchronous client.
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        self.launch: dict[str, Any] = {"env": environment} if environment else {}
        self.clients: list[Any] = []

    def execute(
        self, source: Path, target: Path, parameters: Mapping[str, Any], **options: Any
    ) -> None:
        """Write the executed notebook to `target`, also if it fails. `options` are papermill's."""
        target.parent.mkdir(parents=True, exist_ok=True)
        jupytext.write(jupytext.read(source), target)
        if self.has_kernel:
            self._forget()
        else:
            # What a cell prints reaches the notebook. These streams hold the kernel's own log.
            self.start_kernel(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self.launch)
        options.update(km=self, kernel_name="python3", language="python", progress_bar=False)
        try:
            papermill.execute_notebook(target, target, dict(parameters), **options)
        except papermill.PapermillExecutionError as error:
            raise NotebookError(f"{error.ename}: {plain(error.evalue)}") from None
        except DeadKernelError:
            raise NotebookError("The kernel died. It may have run out of memory.") from None

    def execute_whole(
        self, source: Path, target: Path, parameters: Mapping[str, Any], **options: Any
    ) -> None:
        """Like `execute`, but a notebook that fails gets another name, which the error gives."""
        unfinished = target.with_suffix(".unfinished.ipynb")
        try:
            self.execute(source, unfinished, parameters, **options)
        except NotebookError as error:
            raise NotebookError(f"{unfinished}\n    {error}") from None
        unfinished.replace(target)

    def client(self, **kwargs: Any) -> Any:
        self.clients.append(super().client(**kwargs))
        return self.clients[-1]

    def close(self) -> None:
        self._disconnect()
        if self.has_kernel:
            self.shutdown_kernel(now=True)

    def _forget(self) -> None:
        self._disconnect()
        client = self.blocking_client()
        self.clients.append(client)
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        client.execute(_RESET, silent=True, reply=True, timeout=60)

    def _disconnect(self) -> None:
        """nbclient leaves its sockets open when the kernel is not its own."""
        while self.clients:
            self.clients.pop().stop_channels()
