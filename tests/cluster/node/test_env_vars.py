"""Which of an engine's variables a node takes."""

from foveate.cluster.node.env_vars import ForwardedEnv


def test_a_new_cache_under_the_home_folder_is_forwarded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    variables = {"HF_HOME": "~/caches/hub"}
    assert ForwardedEnv(variables, {}).merged_with({}) == variables
