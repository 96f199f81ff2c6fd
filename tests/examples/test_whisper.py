import wave

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from examples import whisper


@torch.no_grad()
def test_cached_transcription_equals_a_whole_pass_for_each_token():
    model = whisper.whisper(vocabulary=50, width=16, depth=2, heads=4, seed=0).eval()
    model["decoder"].positions.weight.normal_(0, 3)  # or it would repeat one token
    spectrogram, text = torch.randn(2, 80, 12), torch.tensor([[1, 2], [3, 4]])
    tokens, audio = whisper.transcribe(model, spectrogram, text, 6), model["encoder"](spectrogram)
    for _ in range(6):
        text = torch.cat([text, model["decoder"](text, audio)[0][:, -1:].argmax(-1)], 1)
    assert len(tokens.unique()) > 3
    assert tokens.tolist() == text[:, 2:].tolist()


def test_a_wav_file_is_mixed_to_one_channel_and_another_rate_is_refused(tmp_path):
    def written(rate):
        with wave.open(path := str(tmp_path / "sound.wav"), "wb") as file:
            file.setparams((2, 2, rate, 0, "NONE", ""))
            file.writeframes(torch.tensor([2**14, 0, -(2**15), -(2**15)]).short().numpy().tobytes())
        return path

    assert whisper.read_wav(written(16_000)).tolist() == [0.25, -1]
    with pytest.raises(ValueError, match="16-bit sound at 44100 Hz"):
        whisper.read_wav(written(44_100))


def flops(function, *args, **kwargs):
    # The counter knows no formula for the CPU's fused attention, so use the plain one.
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain, FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.pretrained
@torch.no_grad()
def test_whisper_tiny_matches_transformers_in_logits_tokens_and_cost():
    import transformers

    name, model = whisper.REPOSITORY, whisper.pretrained()
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    time = torch.arange(3 * whisper.RATE) / whisper.RATE
    sound = (2000 * time + 40 * (9 * time).sin()).sin() * (13 * time).sin() / 3
    spectrogram = processor(sound.numpy(), sampling_rate=whisper.RATE, return_tensors="pt")
    spectrogram = spectrogram.input_features
    prompt = torch.tensor([processor.tokenizer.prefix_tokens])

    audio, theirs = model["encoder"](spectrogram), reference(spectrogram, decoder_input_ids=prompt)
    logits, caches, audio_caches = model["decoder"](prompt, audio)
    assert_close(audio, theirs.encoder_last_hidden_state, atol=1e-3, rtol=1e-3)
    assert_close(logits, theirs.logits, atol=1e-3, rtol=1e-4)

    def their_step():
        token, past = theirs.logits[:, -1:].argmax(-1), theirs.past_key_values
        encoded = (theirs.encoder_last_hidden_state,)
        return reference(encoder_outputs=encoded, decoder_input_ids=token, past_key_values=past)

    expected = [theirs.logits[0, -1].argmax().item()]
    for _ in range(11):
        theirs.logits = their_step().logits  # the step has extended the cache in place
        expected.append(theirs.logits[0, -1].argmax().item())
    assert whisper.transcribe(model, spectrogram, prompt, 12).tolist() == [expected]

    room = (0, 0, 0, 448 - prompt.shape[1])
    caches = [(*(torch.nn.functional.pad(x, room) for x in (k, v)), n) for k, v, n in caches]
    ours = flops(model["decoder"], prompt[:, :1], audio, caches, audio_caches)
    assert ours <= 1.1 * flops(their_step)
