import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tests.helpers import python, result


def served_model():
    text = Path("serving/models.config").read_text()
    (model,) = text_format.Parse(text, ModelServerConfig()).model_config_list.config
    return model


@pytest.mark.slow
def test_the_configuration_parses_and_awkward_paths_stay_text(export):
    base = shutil.copytree(export, Path.cwd() / 'my "модель" $(x)')
    made = result("serving-config", base)
    model = served_model()
    assert model.base_path == str(base) and made["url"].endswith(f"/v1/models/{model.name}")
    assert model.name.isascii() and model.model_version_policy.HasField("latest")
    assert f"{base}:{base}:ro" in shlex.split(made["docker"])
    assert {"-t", "tensorflow/serving:2.20.0"} <= set(shlex.split(made["docker"]))
    assert f"--model_config_file={Path.cwd()}/serving/models.config" in shlex.split(made["server"])

    result("serving-config", base / "1", "--name", "pinned")
    assert served_model().model_version_policy.specific.versions == [1]


def test_neither_command_is_open_to_the_network_or_shares_batches(export):
    made = result("serving-config", export, "--name", "m")
    server, docker = shlex.split(made["server"]), shlex.split(made["docker"])
    assert [word for word in server if "port" in word.partition("=")[0]] == ["--port=0"]
    assert made["server_url"] == f"unix://{Path.cwd()}/serving/grpc.sock/v1/models/m"
    published = [docker[place + 1] for place, word in enumerate(docker) if word == "-p"]
    assert published == ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    assert not [word for word in server + docker if word.startswith("--enable_batching")]


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH"
)
def test_the_real_server(export, shapes, network):
    made = result("serving-config", export)
    ports = ["--port=8500", "--rest_api_port=8501"]
    server = subprocess.Popen([*network, *shlex.split(made["server"]), *ports])
    try:
        client = python(Path(__file__).with_name("real_client.py"), made["url"], export, shapes)
        subprocess.run([*network, *client], check=True, timeout=300)
    finally:
        server.kill()
        server.wait()
