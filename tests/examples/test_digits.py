from examples import digits


def test_the_demo_catches_a_mistake_shows_the_model_and_reaches_98_percent(capsys):
    assert digits.main() >= 0.98
    printed = capsys.readouterr().out
    assert "16 comes from conv_1" in printed
    assert "(batch, 64, 4, 4)" in printed
