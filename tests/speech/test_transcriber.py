import difflib
import io
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from ovenbird import InputError, ModelError, OptionError, StateError, Transcriber
from ovenbird.base.options import Options
from ovenbird.formats.checkpoint import read_json
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.loading.sources import locate
from ovenbird.speech.loading import open_whisper
from ovenbird.speech.tokens import Tokens, whisper_cpp_metadata
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.engines import record_steps
from tests.speech.sounds import JFK, TINY, noise, samples_of, syllable, tone, words
from tests.speech.toy import write_toy
from tests.support import fixture_path

SYLLABLE = np.pad(syllable(), (4000, 0))


@pytest.fixture(scope="module")
def tiny():
    with Transcriber(TINY, quantize="q8_0", threads=1) as transcriber:
        yield transcriber


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def jfk():
    return samples_of(fixture_path("audio/jfk.flac"))


def test_a_stereo_file_at_44_khz(tiny):
    transcript = tiny.transcribe(fixture_path("audio/jfk.flac"))
    assert (words(transcript.text), transcript.language_name, transcript.duration) == (JFK, "english", 11)


def test_silence_around_speech_adds_no_words(tiny, jfk):
    transcript = tiny.transcribe(np.concatenate([noise(25, 0), jfk, noise(40, 0.003)]))
    assert words(transcript.text) == JFK
    assert transcript.segments[0].start == pytest.approx(25, abs=0.5)
    assert transcript.segments[-1].end == pytest.approx(36, abs=1)


def test_speech_across_the_end_of_a_window_is_written_once(tiny, jfk):
    assert words(tiny.transcribe(np.tile(jfk, 3)).text) == " ".join([JFK] * 3)


def test_half_a_second(tiny, jfk):
    [segment] = tiny.transcribe(jfk[4000:12000]).segments
    assert (words(segment.text), segment.end) == ("and so", 0.5)


@pytest.mark.parametrize(("seconds", "level"), [(0.001, 0), (0.5, 0), (95, 0), (40, 0.01)])
def test_silence_and_hiss_give_no_text(tiny, seconds, level):
    transcript = tiny.transcribe(noise(seconds, level))
    assert (transcript.text, transcript.segments, transcript.duration) == ("", [], seconds)


def test_a_sound_that_is_not_speech_gives_no_text(tiny):
    assert tiny.transcribe(np.pad(tone(0.5), SAMPLE_RATE)).text == ""


def test_a_long_recording_reports_segments_and_progress_as_it_goes(tiny):
    events = []
    file = io.BytesIO(fixture_path("audio/story.ogg").read_bytes())
    transcript = tiny.transcribe(file, on_segment=events.append, progress=lambda *both: events.append(both))
    script = words(fixture_path("audio/story.txt").read_text("utf-8")).split()
    found = words(transcript.text).split()
    assert difflib.SequenceMatcher(None, script, found, autojunk=False).ratio() > 0.85
    assert abs(len(found) - len(script)) < 5
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    reports = [event for event in events if isinstance(event, tuple)]
    assert [event for event in events if event not in reports] == transcript.segments
    assert 0 < events.index(reports[0]) < len(transcript.segments)
    assert reports[-1] == (transcript.duration, transcript.duration)


def test_the_language_is_detected_unless_it_is_given(tiny):
    transcript = tiny.transcribe(fixture_path("audio/german.ogg"))
    assert (transcript.language, words(transcript.text)[:12]) == ("de", "guten morgen")
    assert tiny.transcribe(noise(1, 0), language="pt-BR").language == "pt"


def test_a_prompt_sets_the_spelling(tiny):
    sentence = samples_of(fixture_path("audio/story.ogg"))[: int(3.2 * SAMPLE_RATE)]
    for spelling in ("harbor", "harbour"):
        assert f"the {spelling} was" in words(tiny.transcribe(sentence, prompt=f"We walked to the {spelling}.").text)


def test_the_tokens_of_a_checkpoint_and_of_a_whisper_cpp_file_are_the_same():
    folder = locate(TINY).path
    settings = read_json(folder / "generation_config.json")
    vocabulary = Vocabulary.from_metadata(metadata_from_folder(folder), TINY)
    bare = Vocabulary.from_metadata(
        whisper_cpp_metadata(list(map(vocabulary.token_bytes, range(50257))), 51865, ""), ""
    )
    both = Tokens(vocabulary, 51865, TINY), Tokens(bare, 51865, "")
    for tokens in both:
        assert {f"<|{code}|>": token for code, token in tokens.languages.items()} == settings["lang_to_id"]
        assert {"transcribe": tokens.transcribe, "translate": tokens.translate} == settings["task_to_id"]
        special = range(tokens.start, settings["no_timestamps_token_id"] + 1)
        assert set(tokens.suppressed) == {*settings["suppress_tokens"], *special}
    prompt = " Dr. Øystein's 東京 notes <|endoftext|>"
    assert both[0].encode(prompt) == both[1].encode(prompt)
    assert max(both[0].encode(prompt)) < both[0].end


@pytest.mark.parametrize(
    ("size", "end", "first_timestamp", "languages"),
    [(51864, 50256, 50363, 0), (51865, 50257, 50364, 99), (51866, 50257, 50365, 100)],
    ids=["english", "multilingual", "large-v3"],
)
def test_the_layout_of_each_generation(size, end, first_timestamp, languages):
    metadata = whisper_cpp_metadata([b"%d" % token for token in range(50257)], size, "")
    tokens = Tokens(Vocabulary.from_metadata(metadata, ""), size, "")
    assert (tokens.end, tokens.first_timestamp, len(tokens.languages)) == (end, first_timestamp, languages)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_recordings_share_steps_and_get_what_they_would_alone(toy, beam_size):
    clips = [np.pad(syllable(0.3, hertz), 6000) for hertz in (130, 160, 200, 240)]
    with Transcriber(toy) as transcriber, ThreadPoolExecutor(12) as pool:
        transcribe = partial(transcriber.transcribe, beam_size=beam_size, word_timestamps=True)
        alone = [transcribe(clip) for clip in clips]
        assert len({transcript.segments[0].avg_logprob for transcript in alone}) == len(clips)
        steps = record_steps(transcriber._recogniser.runner, before_step=lambda: time.sleep(0.001))
        assert list(pool.map(transcribe, clips * 3)) == alone * 3
        assert max(map(len, steps)) > beam_size
        assert transcriber._recogniser.runner._runner.driver.stats()["cache_bytes"] == 0


def test_words_join_to_their_segment_and_follow_one_another(tiny):
    transcript = tiny.transcribe(fixture_path("audio/story.ogg"), word_timestamps=True)
    assert transcript.text == tiny.transcribe(fixture_path("audio/story.ogg")).text
    for segment in transcript.segments:
        assert "".join(word.word for word in segment.words) == segment.text
        assert all(0 < word.probability <= 1 for word in segment.words)
    times = [time for segment in transcript.segments for word in segment.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(transcript.duration, abs=1)


def test_beams_find_text_that_is_likelier(tiny):
    clip = samples_of(fixture_path("audio/story.ogg"))[: 13 * SAMPLE_RATE]
    greedy, searched = (tiny.transcribe(clip, beam_size=size) for size in (1, 5))
    assert "a woman with a red umbrella" in words(searched.text)
    assert searched.segments[0].avg_logprob > greedy.segments[0].avg_logprob


def test_pauses_are_cut_out_on_request_and_times_stay_the_recordings(tiny, monkeypatch):
    sentence = samples_of(fixture_path("audio/story.ogg"))[: int(3.2 * SAMPLE_RATE)]
    recording = np.concatenate([noise(5, 0), sentence, noise(40, 0.002), sentence, noise(31, 0)])
    heard, hear = [], tiny._recogniser.runner.hear
    monkeypatch.setattr(tiny._recogniser.runner, "hear", lambda mel: heard.append(mel) or hear(mel))
    transcript = tiny.transcribe(recording, vad_filter=True, word_timestamps=True)
    starts = np.array([word.start for segment in transcript.segments for word in segment.words])
    assert (len(heard), transcript.duration) == (1, len(recording) / SAMPLE_RATE)
    assert np.histogram(starts, [4.4, 8.3, 47.6, 51.5])[0].tolist() == [len(starts) / 2, 0, len(starts) / 2]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_is_forked_during_a_transcription_can_transcribe(toy):
    with Transcriber(toy) as transcriber, ThreadPoolExecutor(1) as pool:
        expected = transcriber.transcribe(SYLLABLE)
        steps = record_steps(transcriber._recogniser.runner)
        working = pool.submit(transcriber.transcribe, np.tile(SYLLABLE, 30))
        while len(steps) < 5:
            time.sleep(0.001)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(transcriber.transcribe(SYLLABLE) != expected))
        assert os.waitpid(child, 0)[1] == 0
        assert working.result().segments


def test_a_callback_can_abandon_the_work_and_closing_ends_it(toy):
    with Transcriber(toy, device="reference") as transcriber:
        expected = transcriber.transcribe(SYLLABLE)
        with pytest.raises(ZeroDivisionError):
            transcriber.transcribe(np.tile(SYLLABLE, 5), progress=lambda done, total: 1 / 0)
        assert transcriber.transcribe(SYLLABLE) == expected
        with pytest.raises(StateError, match="closed"):
            transcriber.transcribe(np.tile(SYLLABLE, 5), progress=lambda done, total: transcriber.close())


def test_quantised_weights_are_cached_and_a_cache_that_fails_changes_nothing(toy, tmp_path):
    def result(cache_dir):
        tensors = open_whisper(locate(toy), Options(quantize="q4_0", cache_dir=cache_dir)).tensors
        return {name: (tensor.type.name, tensor.data.tobytes()) for name, tensor in tensors.items()}

    cold = result(tmp_path)
    entry = max(tmp_path.glob("whisper/*"), key=lambda path: path.stat().st_size)
    made = entry.stat().st_ino
    names = ("encoder.blocks.1.mlp.2", "decoder.token_embedding", "encoder.conv1", "decoder.ln")
    assert [cold[f"{name}.weight"][0] for name in names] == ["Q4_0", "Q8_0", "F32", "F32"]
    assert (result(tmp_path), entry.stat().st_ino) == (cold, made)
    assert result(entry / "not a folder") == cold


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"language": "Klingon"}, OptionError, "'Klingon' is not one .* af, am"),
        ({"language": "yue"}, OptionError, "'yue' is not one"),
        ({"temperature": float("nan")}, OptionError, "temperature"),
        ({"prompt": "word " * 100_000}, InputError, "223 tokens"),
        ({"beam_size": 0}, OptionError, "beam_size must be from 1 to 16"),
        ({"prompt": [1, 2]}, InputError, "must be text"),
    ],
)
def test_bad_settings(tiny, settings, error, cause):
    with pytest.raises(error, match=cause):
        tiny.transcribe(SYLLABLE, **settings)


@pytest.mark.parametrize("name", ["models/llama/model.gguf", "models/llama/checkpoint"])
def test_a_language_model_is_refused(name):
    with pytest.raises(ModelError, match=r"llama.* not a Whisper .*ovenbird run"):
        Transcriber(fixture_path(name))


def test_a_checkpoint_with_another_tokenizer_is_refused(toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "mixed")
    shutil.copy(fixture_path("models/llama/checkpoint/tokenizer.json"), folder)
    with pytest.raises(ModelError, match="mixed: the tokenizer lacks"):
        Transcriber(folder)
