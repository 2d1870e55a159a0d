import json
import subprocess
import sys

from study.storage.status import StudyStatus
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter


def test_status_file_has_keys_of_release(tmp_path):
    status = StudyStatus("name", finished_run_count=2, remaining_run_count=3, is_searching=True)
    with StoreWriter(store := StoreReader(tmp_path)) as writer:
        writer.save_status(status)
    assert (
        json.loads(store.status_path.read_text()).items() >= {"runs_done": 2, "runs_left": 3, "searching": True}.items()
    )
    assert store.read_status() == status


def test_journal_append_replaces_partial_record_of_failed_append(tmp_path):
    with StoreWriter(store := StoreReader(tmp_path)) as writer:
        writer.save_journal(content := b'{"op_code":0}\n')
        store.journal_path.write_bytes(content + b'{"op_')
        writer.save_journal(content := content + b'{"op_code":1}\n')
    assert store.journal_path.read_bytes() == content


def test_printing_status_imports_no_slow_package(tmp_path):
    with StoreWriter(StoreReader(tmp_path)) as writer:
        writer.save_status(StudyStatus("name", failures={"0a": "reason"}))
    script = """
import pathlib, sys
from study.commands.console import create_console, print_status
print_status(create_console(), pathlib.Path(sys.argv[1]))
assert not sys.modules.keys() & {"numpy", "pydantic", "pandas", "torch"}
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
