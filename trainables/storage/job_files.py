"""The names, size limits and errors of the files that a worker exchanges with the driver."""

from trainables.storage.run_directory import CHECKPOINT_NAME, CURVE_NAME, NEGATIVES_NAME, OUTPUTS_NAME, WEIGHTS_NAME

CHUNK_BYTES = 2**22
# The only names that a worker can write.
MAX_FILE_BYTES = {
    CURVE_NAME: 2**28,
    CHECKPOINT_NAME: 2**36,
    OUTPUTS_NAME: 2**34,
    WEIGHTS_NAME: 2**35,
    NEGATIVES_NAME: 2**26,
}
# A job resumes from these, so it can read them, and each upload replaces the stored file immediately.
STATE_NAMES = (CURVE_NAME, CHECKPOINT_NAME)


class JobEndedError(Exception):
    """The driver accepts nothing more for a job: it has ended or reassigned the job, or it cannot write its store."""


class RejectedDataError(Exception):
    """A worker has requested or sent a file or a result that the protocol does not allow."""


class NodeError(Exception):
    """This node cannot train any run, for example because its cache is not writable. The message gives the cause."""
