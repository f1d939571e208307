from gmmhm_fast.utils.storage import compute_digest, compute_file_digest, replace_atomically


def test_digests_known_input_match_sha256_test_vector(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert compute_digest(b"abc") == "ba7816bf8f01cfea"
    assert compute_file_digest(str(tmp_path / "file")).to_bytes(8, "little").hex() == "ba7816bf8f01cfea"


def test_replace_atomically_replaces_on_exit_and_ignores_stale_temporary_file(tmp_path):
    path = tmp_path / "run/file"
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("complete")
        assert not path.exists()
    temporary_path.parent.mkdir()
    temporary_path.write_text("left by a killed process")
    with replace_atomically(path):
        pass
    assert path.read_text() == "complete"
    assert list(path.parent.iterdir()) == [path]
