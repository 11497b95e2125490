import logging

from onnx_seam.util.progress import step_counter, with_progress


def test_a_stage_that_repeats_inside_another_is_info_only_once_in_each_run(caplog):
    with caplog.at_level(logging.DEBUG, "onnx_seam"):
        for _ in range(2):
            for number in with_progress(range(8, 99), "Samples", 91):
                with step_counter(f"Sample {number}"):
                    pass
                if number == 10:
                    break
    one_run = [
        ("INFO", "Samples, 91 to do"),
        ("INFO", "Sample 8"),
        ("DEBUG", "Sample 9"),
        ("DEBUG", "Sample 10"),
    ]
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == one_run * 2
