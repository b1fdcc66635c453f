"""`fastweights bench`: the speed and memory of our layers beside other libraries'.

settings the options
layers   the layers to compare, and one forward and backward step of each
measure  one step's time and peak memory, in a process of its own
run      every layer at every length, with the table and the plot
check    `--check`: the report on whether the GPU kernels are right and faster
"""
