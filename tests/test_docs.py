from docs import families


def test_the_table_of_families_is_current():
    assert families.table() in families.PAGE.read_text(encoding="utf-8"), "run: python docs/families.py"
