"""The default probe: plain prose on several subjects, which no memory should make less likely."""

PROBE = """\
Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The gas is trapped by \
gluten, a stretchy network of proteins that forms when dough is kneaded. A cool kitchen slows the process, \
which many bakers prefer, since a longer rise gives the loaf more flavor.

The city council voted on Tuesday to repair the old railway bridge rather than replace it. Officials said \
the work would take about eighteen months, and that one lane would stay open to traffic. Several residents \
asked how the project would be paid for.

To find a name in a sorted list, look at the middle entry first. If the name comes before it, throw away \
the second half and repeat. Each step cuts the list in two, so even a million entries need only twenty \
comparisons.

"Did you remember to lock the door?" she asked.
"I think so," he said, "but I can go back and check if it would make you feel better."

Most of the water on Earth is in the oceans. Heat from the sun turns some of it into vapor, which cools as \
it rises and falls again as rain or snow."""
