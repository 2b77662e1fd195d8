"""LeRobot folders that are made here, with no LeRobot. `with_lerobot.py` tries the real one."""

import io
import json
import os

import av
import numpy as np
import pytest

import lookback
from lookback.errors import CorruptFileError
from tests.files.dataset.cameras import frame_of, numbers_in
from tests.plain import plain
from tests.sources.both_ways import read

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
CAMERA, LENGTHS = "observation.images.top", [5, 3, 6]


def written(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def film(path, numbers, codec, options):
    with av.open(str(written(path)), "w") as container:
        stream = container.add_stream(codec, 10, options=options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 80, "yuv420p"
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame_of(number), "rgb24")))
        container.mux(stream.encode())


def png(number):
    pytest.importorskip("PIL.Image").fromarray(frame_of(number)).save(data := io.BytesIO(), "PNG")
    return {"bytes": data.getvalue(), "path": None}


def made(folder, version, codec="libx264", options=None):
    """Three episodes with two tasks. Each row's state and frame have its number, and the last two rows are done."""
    episodes, t = np.arange(3).repeat(LENGTHS), np.concatenate([np.arange(size) for size in LENGTHS])
    table = {"observation.state": np.arange(14.0), "action": [[0.5, 1]] * 14, "next.reward": np.ones(14)}
    table |= {"next.done": t >= np.array(LENGTHS)[episodes] - 2, "frame_index": t * 1.0, "episode_index": episodes}
    table = pa.table(table | {"task_index": episodes % 2} | ({} if codec else {CAMERA: list(map(png, range(14)))}))
    dtypes = {"next.done": "bool", "frame_index": "int64", "episode_index": "int64", "task_index": "int64"}
    features = {
        name: {"dtype": dtypes.get(name, "float32"), "shape": [1 + (name == "action")]} for name in table.column_names
    }
    features[CAMERA] = {"dtype": "video" if codec else "image", "shape": [3, 64, 80]}
    info, firsts = {"codebase_version": f"v{version}.0", "fps": 10, "features": features}, [0, 5, 8]
    options = {"g": "3", "bf": "0"} if options is None else options
    if version == 2:
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        written(folder / "meta/episodes.jsonl").write_text(
            "\n".join(json.dumps({"episode_index": n}) for n in range(3))
        )
        (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "pick"}\n{"task_index": 1, "task": "7"}')
        for n, (first, size) in enumerate(zip(firsts, LENGTHS, strict=True)):
            pq.write_table(table.slice(first, size), written(folder / f"data/chunk-000/episode_{n:06}.parquet"))
            if codec:
                film(
                    folder / f"videos/chunk-000/{CAMERA}/episode_{n:06}.mp4", range(first, first + size), codec, options
                )
    else:
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        places = {"chunk_index": [0] * 3, "file_index": [0] * 3, "from_timestamp": np.array(firsts) / 10}
        listed = {"episode_index": range(3)} | {f"videos/{CAMERA}/{name}": own for name, own in places.items()}
        pq.write_table(pa.table(listed), written(folder / "meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(
            pa.table({"task_index": [0, 1], "__index_level_0__": ["pick", "7"]}), folder / "meta/tasks.parquet"
        )
        pq.write_table(table, written(folder / "data/chunk-000/file-000.parquet"))
        if codec:
            film(folder / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(14), codec, options)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def own_frames(folder):
    paths = sorted(folder.rglob("*.mp4"))
    return [frame.to_ndarray(format="rgb24") for path in paths for frame in av.open(str(path)).decode(video=0)]


def assert_is_whole(episodes):
    assert plain([episodes.lengths, episodes.terminated, episodes.returns]) == [LENGTHS, [True] * 3, LENGTHS]
    assert plain(dict(episodes.labels)) == {"task": ["pick", "7", "pick"], "fps": [10] * 3}
    assert plain(numbers_in(episodes["obs.images.top"])) == plain(episodes["obs.state"][:, 0]) == list(range(14))
    assert (episodes["obs.state"].dtype, episodes["action"].shape) == (np.float32, (14, 2))


@pytest.mark.parametrize("version", [2, 3])
def test_images(tmp_path, version):
    assert_is_whole(read(made(tmp_path, version, None)))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_video_in_display_order_is_copied_packet_for_packet(tmp_path, version, codec):
    folder = made(tmp_path / "source", version, codec, {"g": "3", "bf": "0"} if codec == "libx264" else {"g": "2"})
    assert_is_whole(episodes := read(folder))
    assert np.array_equal(episodes["obs.images.top"], own_frames(folder))
    lookback.convert(folder, tmp_path / "copy")
    stored = next((tmp_path / "copy").glob("*.video.npy")).read_bytes()
    assert all(bytes(own) in stored for path in folder.rglob("*.mp4") for own in av.open(str(path)).demux(video=0))


@pytest.mark.parametrize("version", [2, 3])
def test_video_with_b_frames_is_encoded_again_and_it_says_so(tmp_path, version):
    folder = made(tmp_path / "source", version, options={"x264-params": "bframes=2:b-adapt=0:scenecut=0"})
    assert np.array_equal(lookback.read(folder)["obs.images.top"], own_frames(folder))
    with pytest.warns(UserWarning, match=r"encoded \d videos? again"):
        assert_is_whole(lookback.convert(folder, tmp_path / "copy"))
    assert list((tmp_path / "copy").glob("*.video.npy"))
    assert lookback.convert(folder, tmp_path / "exact", video=False) == lookback.read(folder)


def test_episodes_whose_files_are_missing(tmp_path):
    made(tmp_path, 2)
    next(tmp_path.rglob("episode_000000.parquet")).unlink()
    next(tmp_path.rglob("episode_000002.mp4")).unlink()
    with pytest.warns(UserWarning, match=r"lacks files of 2 episodes \(0, 2\)"):
        assert plain(read(tmp_path)["obs.state"]) == [[5], [6], [7]]


@pytest.mark.parametrize("damage", ["info.json", "episode_000001.parquet", "episode_000001.mp4", "too few frames"])
def test_a_damaged_folder_names_the_file_and_leaves_nothing(tmp_path, damage):
    folder = made(tmp_path / "source", 2)
    if damage == "too few frames":
        film(next(folder.rglob(damage := "episode_000001.mp4")), range(2), "libx264", {})
    else:
        os.truncate(next(folder.rglob(damage)), 100)
    with pytest.raises(CorruptFileError, match=damage):
        lookback.convert(folder, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]
