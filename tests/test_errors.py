from jaxlayout.errors import UserError, log


def test_messages_cannot_steer_a_terminal_also_outside_the_command_line(caplog):
    name = "caf\u00e9 100%s\x1b[2J"
    log.warning(f"{name}\nnext")
    assert caplog.messages == [str(UserError(f"{name}\nnext"))] == ["caf\u00e9 100%s\\x1b[2J\nnext"]
