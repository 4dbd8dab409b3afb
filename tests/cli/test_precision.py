import json


def test_a_lower_precision_is_reported_everywhere(run, tmp_path):
    result = run("optimize demo.pt2 --precision bf16 --report r.json --report r.md --report r.html")
    assert result.exit_code == 0
    for text in (result.stdout, (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()):
        assert all(words in text for words in ("Within budget", "Precision", "bf16"))
    assert {layer["precision"] for layer in json.loads((tmp_path / "r.json").read_text())["precision"]["layers"]} == {
        "bf16"
    }
    assert run("verify demo.pt2 demo.frozen.pt2 --max-error 1e-6").exit_code == 1


def test_int8_says_how_to_save_inputs(run):
    result = run("optimize demo.pt2 --precision int8")
    assert result.exit_code == 2
    assert "save_file" in result.stderr
