from tests.back_ends import in_new_process
from tests.commands import run


def test_control_characters_in_a_name_do_not_reach_the_terminal(tmp_path):
    (path := tmp_path / "layers.toml").write_text('[[layer]]\nname = "a\\u001b]0;b\\u0007\\u009bc"\nop = "none"')
    message = run(f"tune {path}", 2).stderr
    assert "layer 1" in message
    assert message.strip().isprintable()


def test_a_name_that_the_locale_cannot_encode_is_escaped():
    script = (
        "import kernwright.cli as cli, kernwright.__main__ as start; "
        "cli.main = lambda **_: print('\\u5c64'); start.main()"
    )
    assert in_new_process(script, PYTHONIOENCODING="cp1252") == "\\u5c64\n"
