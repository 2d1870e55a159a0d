"""A worker's transfers of one job's files. They run in threads, so that the other runs of the device continue."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from trainables.runtime.coroutines import Condition, Coroutine, wait_until
from trainables.storage.file_service import FileKey, FileService
from trainables.storage.job_files import CHUNK_BYTES

T = TypeVar("T")

MAX_ATTACHMENT_BYTES = 2**18

# A thread for every slot of a worker, so that the jobs that wait for a download do not delay the uploads of the others.
_thread_pool = ThreadPoolExecutor(64, thread_name_prefix="job-transfer")


class DriverUnreachableError(Exception):
    """A transfer raised `ConnectionError`. A method's code may raise that too, which only fails its run."""


class TransferCanceledError(Exception):
    """A stop request arrived while the job was waiting for its inputs."""


class JobFileClient:
    """Reads and writes the files of the job `job_id`. Uploads reach the driver in the order that they start."""

    def __init__(self, files: FileService, job_id: str, is_stop_requested: Condition) -> None:
        self.attachments: dict[str, bytes] = {}  # for `JobResult.files`
        self._files, self._job_id, self._is_stop_requested = files, job_id, is_stop_requested
        self._upload: Future[None] | None = None

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def call_download(self, function: Callable[..., T], *arguments: object) -> Coroutine[T]:
        """Call `function`, which reads from the driver, in a thread. A stop request does not wait for that thread."""
        download = _thread_pool.submit(_call_transfer, function, *arguments)
        yield lambda: download.done() or self._is_stop_requested()
        if not download.done():
            raise TransferCanceledError
        return download.result()

    def download_file(self, name: str, parse: Callable[[bytes], T]) -> Coroutine[T]:
        key = FileKey(self._job_id, name)
        return self.call_download(lambda: parse(b"".join(self._files.read_chunks(key))))

    def start_upload(self, name: str, content: bytes) -> Coroutine[None]:
        """Wait for the previous upload, and start this one. The run can train while it is in progress."""
        yield from self.wait_for_upload()
        view = memoryview(content)
        chunks = (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))
        self._upload = _thread_pool.submit(
            _call_transfer, self._files.write_chunks, FileKey(self._job_id, name), chunks
        )

    def attach_file(self, name: str, content: bytes) -> Coroutine[None]:
        """Send a file that the driver needs only with the job's result. A small one saves a round trip that way."""
        if len(content) <= MAX_ATTACHMENT_BYTES:
            self.attachments[name] = content
        else:
            yield from self.start_upload(name, content)

    def wait_for_upload(self) -> Coroutine[None]:
        """Return when the driver has stored the latest upload, or raise its error."""
        upload, self._upload = self._upload, None
        if upload:
            yield from wait_until(upload.done)
            upload.result()


def _call_transfer(function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except ConnectionError as error:
        raise DriverUnreachableError from error
