"""Vector maths in one namespace: the `m` that the formulas of elementwise ops are given."""

from kernelwise.codegen.maths.arithmetic import add as add
from kernelwise.codegen.maths.arithmetic import clamp as clamp
from kernelwise.codegen.maths.arithmetic import floor as floor
from kernelwise.codegen.maths.arithmetic import floor_divmod as floor_divmod
from kernelwise.codegen.maths.arithmetic import left_shift as left_shift
from kernelwise.codegen.maths.arithmetic import maximum as maximum
from kernelwise.codegen.maths.arithmetic import minimum as minimum
from kernelwise.codegen.maths.arithmetic import multiply as multiply
from kernelwise.codegen.maths.arithmetic import relu as relu
from kernelwise.codegen.maths.arithmetic import right_shift as right_shift
from kernelwise.codegen.maths.arithmetic import rint as rint
from kernelwise.codegen.maths.arithmetic import sqrt as sqrt
from kernelwise.codegen.maths.arithmetic import where as where
from kernelwise.codegen.maths.transcendental import erf as erf
from kernelwise.codegen.maths.transcendental import exp as exp
from kernelwise.codegen.maths.transcendental import exp_of_nonpositive as exp_of_nonpositive
from kernelwise.codegen.maths.transcendental import log as log
from kernelwise.codegen.maths.transcendental import normal_cdf as normal_cdf
from kernelwise.codegen.maths.transcendental import power as power
from kernelwise.codegen.maths.transcendental import power_by_scalar as power_by_scalar
from kernelwise.codegen.maths.transcendental import sigmoid as sigmoid
from kernelwise.codegen.maths.transcendental import tanh as tanh
