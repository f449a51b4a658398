from tests.commands import run


def test_control_characters_in_a_name_do_not_reach_the_terminal(tmp_path):
    (path := tmp_path / "layers.toml").write_text('[[layer]]\nname = "a\\u001b]0;b\\u0007\\u009bc"\nop = "none"')
    message = run(f"tune {path}", 2).stderr
    assert "layer 1" in message
    assert message.strip().isprintable()
