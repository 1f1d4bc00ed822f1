"""Which files a table of predictions or of rows to label may replace."""

from pathlib import Path

import pytest

from ckb_lightning import InputError
from ckb_lightning.storage.own_tables import check_replaceable


@pytest.mark.parametrize(
    "text",
    [
        "item,prediction,confidence,true_class\n0,a,0.9,b\n",
        "item,prediction,confidence,note\n" + "0,a,0.9,\n" * 2000 + "1,a,0.9,NA\n",
        "item,prediction,confidence,\n" + "0,a,0.9,\n" * 2000 + "1,a,0.9,mine\n",
        "item,prediction,confidence\n" + "0,a,0.9\n" * 2000 + "1,a,0.9,mine\n",
        "item,prediction,confidence,prediction_ok\n0,a,0.9,1\n",
        "item,prediction,low,high,high_priority\n0,2,1,3,1\n",
        "item,prediction,prediction_ok\n0,2,yes\n",
        "item,label,chosen,fingerprint,comment\n0,,random,,blurred\n",
        "item,label,label_width,chosen,fingerprint\n0,,3,random,\n",
    ],
    ids=range(9),
)
def test_a_file_with_cells_of_the_users_own_is_not_replaced(text):
    Path("out.csv").write_text(text)
    with pytest.raises(InputError, match="holds labels or notes"):
        check_replaceable(Path("out.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "item,prediction,confidence\n",
        "item,prediction,confidence,note\n0,a,0.9,\n1,,,\n",
        "item,prediction,confidence,probability_a,probability_B,embedding_0\n0,a,1,1,1e-09,-2\n",
        "item,prediction,prediction_W,low,high,low_W,high_W\n0,2,2,1,3,-inf,inf\n1,,,,,,\n",
        "item,label,label_width,chosen,fingerprint\n0,,,random,f00\n",
    ],
    ids=range(5),
)
def test_a_file_that_holds_only_what_the_package_wrote_may_be_replaced(text):
    Path("out.csv").write_text(text)
    check_replaceable(Path("out.csv"))
