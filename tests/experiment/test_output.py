from jaxunlearn.experiment.results import output


def test_what_the_first_release_left_goes_too_but_not_a_users_own_folder(tmp_path):
    for name in (".staging-k2x9_a1b/report.json", ".staging-k2x9_a1b/.report-0123456789abcdef", ".staging-site/a.html"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    output.clear(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".staging-site", "a.html"]
