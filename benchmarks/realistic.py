"""Realistic inputs for the real models: sentences, photographs, printed text, files, tunes and a voice."""

import io
import json

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from skimage import data
from tokenizers import Tokenizer

from tests.support.judge import run_session, session
from tests.support.real_models import real_model

SENTENCES = [
    "The night train to Lisbon was cancelled because of a storm on the coast.",
    "Add two eggs, then whisk until the batter is smooth.",
    "Our quarterly revenue rose by 12 percent, mostly from new customers in Asia.",
    "Why does the sky look red at sunset?",
    "She kept the old letters in a tin box under the stairs.",
    "Install the driver before you connect the printer.",
    "The home team lost the final after extra time.",
    "Bees find flowers by colour and by scent.",
]
PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "brick", "grass"]
PORTRAITS = [  # the photograph, and a square in it that holds the face
    ("astronaut", (96, 0, 352, 256)),
    ("camera", (130, 50, 330, 250)),
    ("astronaut", (0, 0, 512, 512)),
    ("astronaut", (150, 40, 310, 200)),
    ("camera", (60, 30, 360, 330)),
    ("astronaut", (140, 10, 500, 370)),
]
HEBREW = [
    "הרכבת לירושלים יוצאת בשעה שמונה.",
    "מדוע השמים אדומים בערב?",
    "הילדים שיחקו בגן, ואחר כך חזרו הביתה.",
    "בוקר טוב!",
    "היא שמרה את המכתבים בקופסה.",
    "הספר מונח על השולחן.",
]
JAPANESE = [  # sentences, each character as its number in the tagger's vocabulary
    # 今日は雨なので、家で本を読みます。
    [690, 36, 14, 1305, 28, 4, 21, 5, 214, 21, 79, 15, 893, 184, 72, 51, 8],
    # 東京の大学で日本語を学んでいる。
    [169, 279, 4, 68, 77, 21, 36, 79, 186, 15, 77, 135, 21, 19, 10, 8],
    # この店のパンは高いが、とてもおいしい。
    [56, 4, 426, 4, 159, 12, 14, 181, 19, 23, 5, 13, 20, 54, 104, 19, 18, 19, 8],
    # 子どもたちは川の近くで遊んだ。
    [137, 147, 54, 11, 165, 14, 203, 4, 406, 83, 21, 1079, 135, 160, 8],
]
IMAGENET = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)  # each colour's mean and standard deviation
PAPER = (236, 232, 222)
RATE, FRAME = 16000, 512
VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)]  # formants, in Hz


def tokens(repository, texts, length=None):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    rows = [list(tokenizer.encode(text).ids) for text in texts]
    width = length or max(row.index(0) if 0 in row else len(row) for row in rows)
    ids = np.array([(row + [0] * width)[:width] for row in rows])  # MiniLM and T5 pad with 0
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def photograph(name):
    return Image.fromarray(getattr(data, name)())


def planes(image, mean, std):
    pixels = (np.asarray(image.convert("RGB"), np.float32) - mean) / std
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def printed(lines, size, height):
    image = Image.new("RGB", size, PAPER)
    for number, line in enumerate(lines):
        place = (6, 4 + number * height * 1.6)
        ImageDraw.Draw(image).text(place, line, (25, 25, 40), ImageFont.load_default(height))
    return image


def minilm():
    samples = [tokens("Xenova/all-MiniLM-L6-v2", SENTENCES[at : at + 2]) for at in range(0, 8, 2)]
    words = np.concatenate([row[row != 0][1:-1] for sample in samples for row in sample["input_ids"]])
    passage = np.array([[101, *words, *words, 102]])  # over 200 tokens, between the start and end markers
    samples.append({"input_ids": passage, "attention_mask": np.ones_like(passage)})
    return [sample | {"token_type_ids": np.zeros_like(sample["input_ids"])} for sample in samples]


def t5_encoder():
    return [tokens("google-t5/t5-small", [sentence], 24) for sentence in SENTENCES]


def resnet50():
    images = (photograph(name).resize((224, 224)) for name in PHOTOGRAPHS)
    return [{"pixel_values": planes(each, *IMAGENET)} for each in images]


def ocr_det():
    pages = (printed(SENTENCES[at : at + 4], (224, 128), 14 + 2 * at) for at in range(6))
    return [{"x": planes(page, 127.5, 127.5)} for page in pages]


def ocr_rec():
    return [{"x": planes(printed([line], (320, 48), 32), 127.5, 127.5)} for line in SENTENCES[:6]]


def ocr_cls():
    """Lines of text, every other one upside down, which is what the model tells."""
    lines = (printed([line], (192, 48), 32).rotate(180 * at) for at, line in enumerate(SENTENCES))
    return [{"x": planes(line, 127.5, 127.5)} for line in lines]


def yolo():
    """Ordinary portraits, every other one mirrored: two of the model's classes are faces."""
    photographs = ((photograph(name), square) for name, square in PORTRAITS)
    arrays = (planes(image.resize((320, 320), box=square), 0, 255) for image, square in photographs)
    return [{"images": each[..., :: (-1) ** at].copy()} for at, each in enumerate(arrays)]


def _voice(pitch, hiss, draw):
    """One second of vowels that glide into each other, on a falling pitch, in white noise."""
    time = np.arange(RATE) / RATE
    pitches = pitch * (1.15 - 0.3 * time + 0.03 * np.sin(2 * np.pi * 3 * time))
    harmonics = np.arange(1, 31)[:, None]
    gains = 1 / harmonics
    for track in draw.permutation(VOWELS).T:
        ratio = harmonics * pitches / np.interp(time, np.linspace(0, 1, len(track)), track)
        gains = gains / np.hypot(1 - ratio**2, ratio / 8)
    wave = (gains * np.sin(2 * np.pi * harmonics * np.cumsum(pitches) / RATE)).sum(0)
    wave *= 0.1 + np.sin(2 * np.pi * 2 * time) ** 2  # four syllables
    return 0.05 * wave / wave.std() + draw.normal(0, hiss, RATE)


def _streamed(name, hop, window, features):
    """Return the frames at the height of each syllable, with the state that the model has reached by then."""
    loaded, samples = session(real_model(name)), []
    signal, *states = loaded.get_inputs()
    for pitch, hiss in ((120, 0.01), (210, 0.02), (160, 0.004), (100, 0.025)):
        wave = _voice(pitch, hiss, np.random.default_rng(pitch))
        state, frames = {each.name: np.zeros(each.shape, np.float32) for each in states}, []
        for start in range(0, RATE - FRAME, hop):
            spectrum = features(np.fft.rfft(wave[start : start + FRAME] * window))
            frames.append(state | {signal.name: spectrum.astype(np.float32).reshape(signal.shape)})
            state = dict(zip(state, list(run_session(loaded, frames[-1]).values())[1:], strict=True))
        samples += [frames[eighth * RATE // 8 // hop] for eighth in (3, 5, 7, 1)]
    return samples


def gtcrn():
    window = np.sqrt(np.hanning(FRAME + 1)[:-1])
    return _streamed("gtcrn", 256, window, lambda bins: np.stack([bins.real, bins.imag], -1))


def dtln():
    return _streamed("dtln", 128, 1, np.abs)


def _speech(seconds, pitch, hiss):
    draw = np.random.default_rng(pitch)
    return np.concatenate([_voice(pitch, hiss, draw) for _ in range(seconds)]).astype(np.float32)


def moonshine():
    """Clips of one to three seconds, a loud one, a quiet one, and a batch of two voices."""
    clips = [
        [_speech(1, 120, 0.01)],
        [_speech(1, 210, 0.002) * 3, _speech(1, 100, 0.02)],
        [_speech(3, 160, 0.004)],
        [_speech(1, 180, 0.004) / 4],
    ]
    return [{"input_values": np.stack(batch)} for batch in clips]


def silero_sequence():
    """Speech between pauses, in frames that start with the last 64 samples of the one before."""
    samples, state = [], np.zeros((1, 1, 128), np.float32)
    for seconds, pitch, hiss in (
        (1, 120, 0.01),
        (2, 210, 0.002),
        (6, 160, 0.004),
        (1, 100, 0.02),
        (3, 140, 0.001),
    ):
        pause = np.random.default_rng(seconds).normal(0, hiss, RATE // 4).astype(np.float32)
        wave = np.concatenate([pause, _speech(seconds, pitch, hiss), pause])
        frames = np.lib.stride_tricks.sliding_window_view(wave, 64 + FRAME)[::FRAME]
        samples.append({"input": frames.copy(), "h": state, "c": state})
    return samples


def magika():
    """Pairs of files, each as its first and last 1,024 bytes. The short ones are padded with 256."""
    numbered, picture = list(enumerate(SENTENCES * 3)), io.BytesIO()
    photograph("coins").save(picture, "BMP")
    texts = [
        " ".join(SENTENCES),
        json.dumps([{"id": at, "text": line} for at, line in numbered], indent=2),
        "id,words,text\n" + "\n".join(f'{at},{len(line.split())},"{line}"' for at, line in numbered),
        "<html><body>\n" + "".join(f"<p>{line}</p>\n" for line in SENTENCES) + "</body></html>",
        "# Notes\n\n" + "\n".join(f"- {line}" for line in SENTENCES[:3]),
        "import sys\n\nfor line in sys.stdin:\n    print(line.upper())",
        "name = server\nport = 8080\ndebug = false",
    ]
    files = [*(text.encode() for text in texts), picture.getvalue()]
    rows = [[*file[:1024], *[256] * 2 * max(1024 - len(file), 0), *file[-1024:]] for file in files]
    return [{"bytes": np.array(rows[at : at + 2], np.int32)} for at in range(0, len(rows), 2)]


def wake_embedding():
    """Windows of 76 mel frames, from openWakeWord's own front end, singly and in batches."""
    loaded, samples = session(real_model("wake_spectrogram")), []
    for count, pitch, hiss, gain in (
        (1, 120, 0.01, 1),
        (3, 210, 0.002, 2),
        (1, 160, 0.004, 0.2),
        (2, 100, 0.02, 1),
        (1, 180, 0.001, 0.5),
    ):
        wave = _speech(1, pitch, hiss)[None] * np.float32(gain * 32767)
        [mels] = run_session(loaded, {"input": wave}).values()
        windows = [mels[0, 0, 8 * at : 8 * at + 76, :, None] for at in range(count)]
        samples.append({"input_1": np.stack(windows) / 10 + 2})
    return samples


def basic_pitch():
    """Two seconds of plucked notes at 22,050 Hz: a scale, a chord, a bass line and a quiet, high tune."""
    time, samples = np.arange(43844) / 22050, []
    for notes, gap, gain in (
        ((60, 62, 64, 65, 67, 69), 0.3, 0.2),
        ((48, 55, 60, 64), 0.03, 0.1),
        ((40, 43, 45, 47), 0.45, 0.3),
        ((76, 79, 74, 81, 72), 0.35, 0.03),
    ):
        wave = np.random.default_rng(notes).normal(0, 0.01, len(time))
        for at, note in enumerate(notes):
            age, harmonics = np.maximum(time - 0.1 - at * gap, 0), np.arange(1, 9)[:, None]
            partials = np.sin(2 * np.pi * 440 * 2 ** ((note - 69) / 12) * harmonics * age) / harmonics
            wave += (partials * np.exp(-age * (2 + harmonics))).sum(0)
        samples.append({"serving_default_input_2:0": (gain * wave).astype(np.float32)[None, :, None]})
    return samples


def nakdimon():
    """Hebrew sentences without their vowel points, singly and as a pair that is padded with 0."""
    letters = ["", *"HO5 !\"'(),-.:;?", *map(chr, range(0x5D0, 0x5EB))]
    samples = []
    for lines in (*zip(HEBREW[:4]), HEBREW[4:]):
        width = max(map(len, lines))
        rows = [[*map(letters.index, line), *[0] * (width - len(line))] for line in lines]
        samples.append({"input_1": np.array(rows, np.float32)})
    return samples


def orientation():
    """Printed pages, turned each of four ways, singly and as a pair, and a photograph on its side."""
    pages = [printed(SENTENCES[at:] * 3, (224, 224), 9 + 2 * at).rotate(90 * at) for at in range(5)]
    sideways = photograph("coffee").resize((224, 224)).rotate(90)
    arrays = [planes(each, *IMAGENET) for each in (*pages, sideways)]
    return [{"x": each} for each in (*arrays[:3], np.concatenate(arrays[3:5]), arrays[5])]


def _mel_levels(wave, bands=160):
    """Decibels below the peak, on Slaney's mel scale, mapped from -80 to 0 onto -1 to 1."""
    frames = np.lib.stride_tricks.sliding_window_view(wave, FRAME + 1)[:: FRAME // 2]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1))) ** 2
    mels, bins = np.linspace(0, 45.25, bands + 2), np.fft.rfftfreq(FRAME + 1, 1 / RATE)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    energy = power @ np.array([np.interp(bins, each, (0, 2 / np.ptp(each), 0)) for each in corners]).T
    return np.log10(np.maximum(energy / energy.max(), 1e-8)) / 4 + 1


def aecmos():
    """Calls, as the far end, the microphone and an echo canceller's output, with more or less echo left."""
    samples = []
    for seconds, pitch, hiss, voice, left in (
        (2, 120, 0.001, 1, 0),
        (3, 210, 0.002, 1, 0.5),
        (2, 160, 0.004, 0, 1),
        (4, 100, 0.01, 0.5, 0.1),
        (2, 180, 0.001, 0.1, 0.03),
    ):
        far, near = _speech(seconds, pitch, 0.001), np.roll(_speech(seconds, 330 - pitch, hiss), 3000) * voice
        echo = np.roll(far, 800) / 2
        levels = [_mel_levels(wave) for wave in (far, near + echo, near + left * echo)]
        samples.append({"input": np.array([levels], np.float32), "h0": np.zeros((4, 1, 64), np.float32)})
    return samples


def swift_f0():
    """Low and high voices, loud and quiet, searched over the model's whole range of pitches."""
    limits = {"fmin": np.array(46.875, np.float32), "fmax": np.array(2093.75, np.float32)}
    voices = ((120, 0.002, 1), (210, 0.001, 4), (160, 0.004, 0.2), (100, 0.003, 2), (230, 0.006, 1))
    return [limits | {"audio": _speech(1, pitch, hiss)[None] * gain} for pitch, hiss, gain in voices]


def captcha():
    """Short codes of several widths, tilted, on speckled paper."""
    samples = []
    for at, code in enumerate(("7K3m", "x9Tq2", "48a", "Bn5Ry6", "p2W8")):
        image = printed([code], (32 * len(code), 64), 44).rotate(3 * at - 6, fillcolor=PAPER)
        pixels = planes(image.convert("L"), 127.5, 127.5)[:, :1]
        speckle = np.random.default_rng(at).normal(0, 0.03 * at, pixels.shape)
        samples.append({"input1": np.clip(pixels + speckle, -1, 1).astype(np.float32)})
    return samples


def pyannote():
    """Two voices that take turns or overlap, one between pauses, and a batch of two."""
    low, high, quiet = _speech(1, 120, 0.002), _speech(1, 210, 0.002), _speech(1, 160, 0.004) / 4
    pause = np.random.default_rng(0).normal(0, 0.002, RATE // 2).astype(np.float32)
    clips = [[(low, high)], [(low, low + high)], [(pause, high * 3, pause)], [(quiet, pause), (pause, low)]]
    return [{"input_values": np.stack([np.concatenate(each) for each in batch])[:, None]} for batch in clips]


def dtln_waveform():
    """DTLN's second stage, on frames that its first has masked, with the state that it has reached."""
    first, second, samples = session(real_model("dtln")), session(real_model("dtln_waveform")), []
    for pitch, hiss, eighth in ((120, 0.01, 3), (210, 0.02, 5), (160, 0.004, 1), (100, 0.025, 3)):
        wave = _speech(1, pitch, hiss)
        before = state = np.zeros((1, 2, 128, 2), np.float32)
        for start in range(0, eighth * RATE // 8, 128):
            bins = np.fft.rfft(wave[None, None, start : start + FRAME])
            levels = np.abs(bins).astype(np.float32)
            mask, before = run_session(first, {"input_2": levels, "input_3": before}).values()
            sample = {"input_4": np.fft.irfft(bins * mask).astype(np.float32), "input_5": state}
            _, state = run_session(second, sample).values()
        samples.append(sample)
    return samples


def plcmos():
    """Speech that has lost from none to a third of its 20 ms packets, each clip with a rater of its own."""
    samples = []
    for seconds, pitch, hiss, loss in (
        (1, 120, 0.001, 0),
        (2, 210, 0.002, 0.05),
        (1, 160, 0.004, 0.33),
        (1, 100, 0.01, 0.15),
        (2, 180, 0.0003, 0),
    ):
        draw, packets = np.random.default_rng(pitch), _speech(seconds, pitch, hiss).reshape(-1, RATE // 50)
        wave = (packets * (draw.random((len(packets), 1)) >= loss)).ravel()
        frames = np.lib.stride_tricks.sliding_window_view(wave, FRAME)[:: FRAME // 2]
        power = np.abs(np.fft.rfft(frames * np.hamming(FRAME + 1)[:-1])) ** 2
        levels = np.log(np.where(power > 0, power, power[power > 0].min() * 1e-12)) / 20
        rater = draw.normal(size=(1, 64)).astype(np.float32)
        samples.append({"degraded_audio": levels[None, None].astype(np.float32), "rater_embed": rater})
    return samples


def watermark():
    """Thumbnails, singly and as a pair, in each of which RivaGAN's own encoder has hidden 32 bits."""
    encoder, samples = session(real_model("watermark_encoder")), []
    for at, (names, size) in enumerate(
        (
            (["astronaut"], (48, 48)),
            (["chelsea"], (56, 40)),
            (["coffee", "rocket"], (36, 32)),
            (["camera"], (40, 48)),
        )
    ):
        images = (photograph(name).resize(size) for name in names)
        frames = np.concatenate([planes(image, 127.5, 127.5) for image in images])
        frames = frames[:, ::-1, None].copy()  # BGR
        bits = np.random.default_rng(at).integers(0, 2, (len(names), 32)).astype(np.float32)
        [marked] = run_session(encoder, {"frame": frames, "data": bits}).values()
        samples.append({"frame": marked.clip(-1, 1)})
    return samples


def tagger():
    """Japanese sentences, singly and as a long passage, padded with 0. The output holds only labels."""
    texts = [*JAPANESE, np.concatenate(JAPANESE * 3)]
    rows = (np.pad(text, (0, 256 - len(text)))[None].astype(np.int64) for text in texts)
    return [{"input.1": ids, "onnx::Unsqueeze_1": np.sign(ids), "input.3": ids * 0} for ids in rows]


def kokoro():
    """Random phonemes and voices, in their real ranges."""
    draws = map(np.random.default_rng, range(4))
    return [
        {
            "input_ids": draw.integers(1, 178, (1, 12)),
            "style": draw.uniform(-0.2, 0.2, (1, 256)).astype(np.float32),
            "speed": np.ones(1, np.float32),
        }
        for draw in draws
    ]
