import pytest


@pytest.fixture(autouse=True)
def _an_empty_cache_of_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
