import subprocess
import sys

from moetune.api.http.examples import TABLE_EXAMPLE
from tests.tuner.stock import ROUTER, SHAPE, store_sweep

CHECKS = (
    "not_a_server_error,status_code_conformance,"
    "content_type_conformance,response_schema_conformance"
)


def test_the_example_table_can_be_imported(client):
    assert client.post("/v1/imports", content=TABLE_EXAMPLE).json()["rows"] == 1


def test_schemathesis_finds_no_500_and_no_undocumented_answer(client, database, tmp_path):
    store_sweep(database, [SHAPE, ROUTER])
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"),
        *("--checks", CHECKS, "--phases", "examples,fuzzing"),
        *("--max-examples", "5", "--seed", "0", "--suppress-health-check", "all"),
    ]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
