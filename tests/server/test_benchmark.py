"""The serving benchmark's harness. No time is asserted."""

from benchmarks.serving import multiplex
from benchmarks.serving.__main__ import main


def test_both_engines_do_the_same_work(llama_folder, capsys):
    main(
        [
            f"--model={llama_folder}",
            "--device=cpu",
            "--rounds=1",
            "--requests=4",
            "--clients=2",
            "--long=40",
            "--graphs",
            "--multiplex",
            "--cut=0.8",
        ]
    )
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith(" of 4 |")]
    assert [row.endswith("| 4 of 4 |") for row in rows] == [True, True, False, True] * 2


def test_both_lanes_work_in_every_arrangement(llama_folder, capsys):
    sizes = ["--batch=3", "--cached=20", "--prompts=2", "--prompt-tokens=24", "--seconds=0.01", "--rounds=1"]
    multiplex.main([f"--model={llama_folder}", "--device=cpu", *sizes])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert len({(row[0], row[1]) for row in rows}) == 4
    assert all(float(cell.split()[0]) > 0 for row in rows for cell in row[2:5])
