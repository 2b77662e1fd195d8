"""Files in the layouts that other tools write, made here."""

import io
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import lookback
from lookback.cli import main
from lookback.errors import CorruptFileError
from lookback.packed.flat.arguments import Arguments
from lookback.sources.source import opened
from tests.plain import plain
from tests.sources.both_ways import read

COLUMNS = {
    "observations": np.arange(14, dtype=np.float32).reshape(7, 2),
    "actions": np.arange(7),
    "rewards": np.arange(7) / 2,
    "terminals": np.arange(7) == 4,
    "timeouts": np.arange(7) == 6,
    "note": np.array(list("abcdefg")),
}


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def hdf5(path, content):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, value in content.items():
            if "@" in name:
                file.require_group(name.split("@")[0]).attrs[name.split("@")[1]] = value
            else:
                file[name] = value.astype(object) if getattr(value, "dtype", None) == "U1" else value
    return path


def parquet(path, columns, **options):
    table = pytest.importorskip("pyarrow").table({name: np.asarray(own).tolist() for name, own in columns.items()})
    pytest.importorskip("pyarrow.parquet").write_table(table, path, **options)
    return path


def zarr(path, content, **options):
    group = pytest.importorskip("zarr").open_group(path, mode="w", **options)
    for name, value in content.items():
        group[name] = value
    return path


def text(path, columns):
    rows = [
        dict(zip(columns, row, strict=True)) for row in zip(*(own.tolist() for own in columns.values()), strict=True)
    ]
    lines = (
        map(json.dumps, rows)
        if path.suffix == ".jsonl"
        else [",".join(columns)] + [",".join(f'"{v}"' for v in row.values()) for row in rows]
    )
    path.write_text("\n".join(lines))
    return path


WRITERS = {
    "npz": lambda path, columns: np.savez(path, **columns),
    "compressed.npz": lambda path, columns: np.savez_compressed(
        path, **{k: np.asfortranarray(v) for k, v in columns.items()}
    ),
    "HDF5": hdf5,
    "parquet": lambda path, columns: parquet(path, columns, row_group_size=3),
    "zarr": zarr,
    "csv": text,
    "jsonl": text,
}


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("ending", WRITERS)
def test_flat_columns_in_each_container(tmp_path, ending):
    WRITERS[ending](path := tmp_path / f"data.{ending}", COLUMNS)
    episodes = read(path)
    assert plain([episodes.lengths, episodes.terminated, episodes.truncated]) == [[5, 2], [True, False], [False, True]]
    assert plain([episodes[key] for key in ("obs", "action", "reward", "note")]) == plain(
        [COLUMNS[key] for key in ("observations", "actions", "rewards", "note")]
    )


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("ending", [e for e in WRITERS if e not in ("csv", "zarr")])
def test_a_file_that_is_cut_off_gets_one_error_and_leaves_no_folder(tmp_path, ending):
    WRITERS[ending](path := tmp_path / f"data.{ending}", COLUMNS)
    os.truncate(path, path.stat().st_size - 30)
    with pytest.raises(ValueError, match=f"data.{ending}"):
        lookback.convert(path, tmp_path / "out")
    assert os.listdir(tmp_path) == [path.name]


def demo(name, steps, **more):
    """As robomimic has it: `dones` is 1 from the success on."""
    own = {"obs/pos": np.arange(steps), "next_obs/pos": np.arange(steps) + 1, "actions": np.ones((steps, 2))}
    own |= {"rewards": np.ones(steps), "dones": np.arange(steps) >= steps - 3, "states": np.ones((steps, 3))}
    return {f"data/{name}/{key}": value for key, value in (own | more).items()} | {f"data/{name}@num_samples": steps}


def test_robomimic(tmp_path):
    content = demo("demo_10", 5) | demo("demo_2", 4) | {"data/demo_2@model_file": "<xml/>", "data@total": 9}
    with pytest.warns(UserWarning, match=r"left out \['mask'\]"):
        episodes = read(hdf5(tmp_path / "demo.hdf5", content | {"mask/train": np.array([b"demo_2"])}))
    assert plain([episodes.lengths, episodes.terminated, episodes.last_obs]) == [[4, 5], [True] * 2, {"pos": [4, 5]}]
    assert plain(dict(episodes.labels)) == {"model_file": ["<xml/>", None], "num_samples": [4, 5]}
    assert list(episodes[0].extra_model_outputs) == ["states", "dones"]


def test_a_column_that_is_not_alike_in_all_groups_is_named(tmp_path):
    content = demo("demo_0", 4, only=np.ones(4)) | demo("demo_1", 4, states=np.ones((4, 5)))
    with pytest.warns(UserWarning, match=r"left out \['only', 'states'\]"):
        read(hdf5(tmp_path / "demo.hdf5", content))
    with pytest.raises(ValueError, match=r"demo.hdf5, data/demo_1: action, unlike in .*demo_0: expected shape \(2,\)"):
        lookback.read(hdf5(tmp_path / "demo.hdf5", content | {"data/demo_1/actions": np.ones((4, 3))}))


def test_isaac_lab(tmp_path):
    content = {}
    for number, steps in enumerate([3, 1]):
        own = {
            "obs/joint_pos": np.ones((steps, 2)),
            "actions": np.ones((steps, 2)),
            "states/robot/pose": np.ones((steps, 7)),
        }
        own |= {"initial_state/robot/pose": np.full((1, 7), number)}
        content |= {f"data/demo_{number}/{key}": value for key, value in own.items()} | {
            f"data/demo_{number}@success": True
        }
    episodes = read(hdf5(tmp_path / "isaac.hdf5", content))
    assert plain(dict(episodes.labels)) == {"initial_state.robot.pose": [[0] * 7, [1] * 7], "success": [True, True]}
    assert episodes["states.robot.pose"].shape == (4, 7)


def test_maniskill_whose_success_comes_and_goes(tmp_path):
    own = {"obs": np.arange(5), "actions": np.ones(4), "terminated": [0, 1, 0, 0], "truncated": [0, 0, 0, 1]}
    own |= {"env_states/cube": np.arange(5), "success": [0, 1, 0, 0]}
    episodes = read(hdf5(tmp_path / "t.h5", {f"traj_{n}/{key}": value for n in (0, 1) for key, value in own.items()}))
    assert plain([episodes.truncated, episodes.terminated, episodes.last_obs]) == [[True] * 2, [False] * 2, [4, 4]]
    assert plain(episodes[0]["env_states.cube"]) == [0, 1, 2, 3]


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policy(tmp_path, version):
    content = {"data/state": np.arange(5.0), "data/action": np.arange(5.0), "meta/episode_ends": np.array([3, 5])}
    episodes = read(zarr(tmp_path / "pusht.zarr", content, zarr_format=version))
    assert plain([episodes.lengths, episodes.last_obs_unknown]) == [[3, 2], [True, True]]


def test_imitation_whose_infos_are_never_unpickled(tmp_path):
    columns = {"obs": np.arange(7), "acts": np.arange(5), "rews": np.ones(5), "indices": [3], "terminal": [True, False]}
    np.savez(tmp_path / "demos.npz", infos=np.array([Trap()] * 5), **columns)
    with pytest.warns(UserWarning, match=r"left out \['infos'\]"):
        episodes = read(tmp_path / "demos.npz")
    assert plain([episodes.last_obs, episodes.terminated, episodes["obs"]]) == [[3, 6], [True, False], [0, 1, 2, 4, 5]]
    with pytest.raises(ValueError, match="infos is pickled"):
        lookback.read(tmp_path / "demos.npz", names={"obs": "infos"})


def test_a_zarr_array_with_a_pickle_for_a_codec_is_never_read(tmp_path):
    path = zarr(tmp_path / "data.zarr", {"obs": np.ones(2), "action": np.ones(2), "v": np.ones(2)}, zarr_format=2)
    described = json.loads((path / "v/.zarray").read_text())
    (path / "v/.zarray").write_text(json.dumps(described | {"compressor": {"id": "pickle"}}))
    (path / "v/0").write_bytes(pickle.dumps(Trap()))
    with pytest.warns(UserWarning, match=r"left out \['v'\]"):
        read(path)


def test_a_folder_of_dreamer(tmp_path):
    for number, steps in (10, 2), (2, 3):
        rows = np.arange(steps + 1)
        own = {"image": rows, "action": rows, "reward": rows, "is_first": rows == 0, "is_terminal": rows * steps == 4}
        np.savez_compressed(tmp_path / f"20240101T000000-{number}.npz", **own)
    (tmp_path / "notes.txt").write_text("trained for a day")
    with pytest.raises(ValueError, match="shifted="):
        lookback.read(tmp_path)
    episodes = read(tmp_path, shifted=True)
    assert plain([episodes["action"], episodes.last_obs, episodes.terminated]) == [
        [1, 2, 3, 1, 2],
        [3, 2],
        [False, True],
    ]


def test_a_folder_of_logs_whose_first_has_only_whole_numbers(tmp_path):
    (tmp_path / "1.csv").write_text("obs,action\n0,0\n1,0\n")
    (tmp_path / "2.csv").write_text("obs,action\n0.5,0.5\n")
    assert plain(read(tmp_path)["obs"]) == [0, 1, 0.5]


def test_columns_that_cannot_be_read_or_fit_nothing_are_never_read(tmp_path):
    h5py = pytest.importorskip("h5py")
    path = hdf5(tmp_path / "data.h5", {"obs": [1, 2], "action": [1, 2], "link": h5py.SoftLink("/nowhere")})
    with h5py.File(path, "a") as file:
        file.create_dataset("huge", (10**6, 10**5), np.float32, chunks=(1, 1000))
    with pytest.warns(UserWarning, match=r"left out \['huge', 'link'\]"):
        assert read(path).num_steps == 2
    with pytest.raises(MemoryError, match="GB"):
        lookback.read(path, names={"obs": "huge", "action": "huge"}, extras=[])


def test_a_tensor_column_of_ray_and_an_image_of_hugging_face(tmp_path):
    pa, png = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (4, 2), (1, 2, 3)).save(png, "PNG")
    tensor = {"ARROW:extension:name": "ray.data.arrow_tensor", "ARROW:extension:metadata": "[2, 3]"}
    table = pa.table(
        {"obs": [list(range(6))] * 3, "action": [0] * 3, "camera": [{"bytes": png.getvalue(), "path": None}] * 3}
    )
    table = table.cast(table.schema.set(0, table.schema.field(0).with_metadata(tensor)))
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "ray.parquet")
    episodes = read(tmp_path / "ray.parquet")
    assert (episodes["obs"].shape, episodes["camera"].shape, plain(episodes["camera"][0, 0, 0])) == (
        (3, 2, 3),
        (3, 2, 4, 3),
        [1, 2, 3],
    )


@pytest.mark.parametrize("cells", [[1, 2, 3, None], [[1], [2], [3], [None]], ["1", "2", "3", "n/a"]])
def test_a_bad_cell_far_into_a_parquet_file_has_its_row(tmp_path, cells, monkeypatch):
    monkeypatch.setattr("lookback.packed.flat.readers._MOST_ROWS", 2)
    path = parquet(tmp_path / "data.parquet", {"obs": np.array(cells, object), "action": [0] * 4})
    with pytest.raises(ValueError, match=r"data.parquet: obs: .* in row 3"):
        lookback.convert(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_line_of_rllib_has_many_steps(tmp_path):
    batch = {"type": "SampleBatch", "obs": [[0], [1]], "actions": [0, 1], "dones": [False, True]}
    (tmp_path / "out.json").write_text(json.dumps(batch) + "\n" + json.dumps(batch))
    assert plain(read(tmp_path / "out.json").lengths) == [2, 2]
    (tmp_path / "out.json").write_text(json.dumps(batch | {"obs": "BCJNGGhAOQEAAAAAAAAAAAAAAAAAAAAA"}))
    with pytest.raises(ValueError, match="obs: found packed pickles"):
        lookback.read(tmp_path / "out.json")


LOG = "episode,obs,action,reward,done\n0,0.5,1,1,False\n0,1.5,0,2,True\n1,2.5,1,3,False\n"


@pytest.mark.parametrize(
    "saved",
    [
        LOG.replace(",", ";"),
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", "\t"),
        LOG.replace(",", " | "),
        LOG.replace(",", "  "),
        LOG.replace(",", " , "),
        LOG.upper(),
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\r"),
        LOG.replace("\n", "\n\n,,,,\n"),
        LOG.replace("\n", ",\n"),
        "Run 7: actions, rewards\nmade today,by a robot\n\n" + LOG,
        "sep=;\n" + LOG.replace(",", ";"),
        "# " + LOG,
        LOG.replace("True\n", "True\n" + LOG.partition("\n")[0] + "\n"),
        "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(LOG.splitlines())),
    ],
)
def test_a_log_as_people_save_it(tmp_path, saved):
    (tmp_path / "log.csv").write_text(saved, encoding="utf-8", newline="")
    episodes = read(tmp_path / "log.csv")
    assert plain([episodes[key] for key in ("obs", "action", "reward")]) == [[0.5, 1.5, 2.5], [1, 0, 1], [1, 2, 3]]
    assert (plain(episodes.terminated), episodes[0].extra_model_outputs) == ([True, False], {})


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (("title\n" + LOG.replace("1.5", "#DIV/0!")).encode(), r"found '#DIV/0!' in row 1 \(line 4\)"),
        (LOG.replace("1.5", "").encode(), r"obs: expected a value in each row, found none in row 1 \(line 3\)"),
        (LOG.replace("1.5", "1,5").encode(), "found more cells in line 3"),
        (LOG.replace(",", ";").replace("1.5", "1,500").encode(), "found '1,500' in row 1"),
        (LOG.replace("reward", "obs").encode(), "found 'obs' several times"),
        (LOG.encode("utf-16"), "save it as UTF-8"),
        (LOG.partition("\n")[0].encode(), "expected steps"),
        (b"", "expected a column|expected steps"),
    ],
)
def test_a_log_that_is_unclear_says_why(tmp_path, saved, message):
    (tmp_path / "log.csv").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        lookback.read(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("data.zarr.tar.gz", ValueError, "unpack it first"),
        ("data.pkl", ValueError, "pickles are never loaded"),
        ("data.xlsx", CorruptFileError, "known by their endings"),
        ("data.npz", CorruptFileError, "damaged, or of another kind"),
    ],
)
def test_other_files(tmp_path, name, error, message):
    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(error, match=message):
        lookback.read(tmp_path / name)


def test_paths_that_are_missing_or_empty_and_arguments_that_do_not_apply(tmp_path):
    with pytest.raises(FileNotFoundError):
        lookback.read(tmp_path / "none.csv")
    with pytest.raises(ValueError, match=r"a folder of one kind of .* found none"):
        lookback.read(tmp_path)
    lookback.save(tmp_path / "run.npz", lookback.Episodes.from_columns(COLUMNS))
    assert read(tmp_path / "run.npz").num_steps == 7
    with pytest.raises(ValueError, match="are for a file of columns"):
        lookback.read(tmp_path / "run.npz", last="drop")


@pytest.mark.parametrize("ending", ["npz", "HDF5", "parquet"])
def test_one_long_episode_converts_in_flat_memory(tmp_path, ending):
    obs, path = np.arange(20_001, dtype=np.float32)[:, None].repeat(1000, 1), tmp_path / f"data.{ending}"
    if ending == "parquet":
        pa = pytest.importorskip("pyarrow")
        table = pa.table({"obs": pa.FixedSizeListArray.from_arrays(obs.ravel(), 1000), "action": obs[:, 0]})
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    else:
        WRITERS[ending](path, {"obs": obs, "action": obs[:, 0]})
    tracemalloc.start()
    dataset = lookback.convert(path, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and len(dataset) == 1 and np.array_equal(dataset["obs"], obs)  # Of 80 MB.


def test_a_narrow_parquet_column_does_not_make_a_wide_one_come_in_large_batches(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    obs = pa.FixedSizeListArray.from_arrays(np.zeros(20_000_000, np.float32), 1000)
    parquet.write_table(pa.table({"obs": obs, "action": np.zeros(20_000)}), tmp_path / "data.parquet")
    before = pa.total_allocated_bytes()
    with opened(tmp_path / "data.parquet", Arguments.checked(None, None, "auto", None, None)) as source:
        peak = max(pa.total_allocated_bytes() - before for _ in source.blocks())
    assert peak < 40e6  # Of 80 MB.


def test_a_json_array_is_told_from_json_lines(tmp_path):
    (tmp_path / "log.json").write_text('[{"obs": 1, "action": 2}]')
    with pytest.raises(ValueError, match=r"expected JSON Lines, .* found '\[\{.* on line 1"):
        lookback.read(tmp_path / "log.json")


def test_the_command_line_says_what_it_took_and_speaks_of_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("ep,x,y,act,done,v\n0,1,2,0,1,5\n0,3,4,0,0,5\n")
    arguments = ["log.csv", "--name", "obs=x,y", "--name", "episode=ep"]
    assert main(["convert", *arguments, "out"]) == 1
    assert "pass --split to end an episode at each flag, or --no-split to go on" in capsys.readouterr().err
    assert main(["convert", *arguments, "out", "--no-split"]) == 0
    assert capsys.readouterr().err.splitlines() == [
        "columns: obs=x+y, episode=ep, action=act, done=done",
        "extras: v, done",
        "the last observation of 1 episode is unknown",
    ]
    assert main(["show", *arguments, "--split"]) == 0
    assert capsys.readouterr().out.startswith("log.csv: 2 episodes, 2 steps\nfirst:")
