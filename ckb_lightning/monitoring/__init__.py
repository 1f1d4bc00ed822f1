"""``ckb monitor``: new data is judged batch by batch, and the findings join a history.

- ``batches`` splits the data and diagnoses each batch, and ``entries`` makes plain data of that.
- ``history`` joins the entries to those of earlier calls, and ``timeline`` puts them in order.
- ``falls`` finds where the true score has fallen. ``status`` says what is wrong now, and
  ``commands`` gives the command that deals with it.
- ``report`` runs all that, and writes ``monitor.json``. ``page`` and ``charts`` make the page.
"""
