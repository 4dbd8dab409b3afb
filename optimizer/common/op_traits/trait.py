"""The facts that can be stated about an op by its name alone."""

from dataclasses import dataclass, field
from enum import Enum, auto


class Trait(Enum):
    """A trait holds for every overload of an op."""

    # What the result shares storage with.

    #: Always a view of the first operand, whatever its strides are.
    VIEW = auto()
    #: A view that only reorders the dimensions.
    PERMUTE = auto()
    #: The same elements in another shape: a view if the strides allow, else a copy.
    RESHAPE = auto()
    #: A view of the first operand, or that operand itself, for some arguments.
    MAY_VIEW = auto()
    #: May share storage with any tensor operand, though its schema does not say so.
    UNDECLARED_ALIAS = auto()
    #: A composite op that is known never to return a view, which spares finding out.
    FRESH = auto()
    #: Makes a sparse tensor, though a file records every tensor as dense.
    SPARSE = auto()
    #: Converts to another dtype or device.
    CAST = auto()

    # What it does besides computing its result.

    #: Named like an in-place op, but writes no element.
    WRITES_NOTHING = auto()
    #: Writes its running statistics if its arguments say that it is training.
    UPDATES_STATISTICS_IN_TRAINING = auto()
    DROPOUT = auto()
    #: Returns memory that it has not written.
    UNINITIALIZED = auto()
    #: Reads or writes something outside the program.
    EXTERNAL_EFFECT = auto()
    #: Raises on some values, such as an index out of range or a singular matrix.
    FALLIBLE = auto()

    # What it reads.

    #: Sees the storage behind a tensor, and not only its elements.
    READS_STORAGE = auto()
    #: Reads only the shape, dtype and layout of its first operand.
    READS_METADATA_OF_FIRST = auto()
    #: Reads only the shape or dtype of its second operand.
    READS_METADATA_OF_SECOND = auto()

    # Dtypes.

    #: Raises unless all of its tensors have one dtype.
    ONE_DTYPE = auto()
    #: The result has the dtype of the first operand, unless the op is given a `dtype`.
    DTYPE_OF_FIRST = auto()
    #: A kernel that only frostfold emits, and only for operands whose dtypes are checked.
    CHECKED_DTYPE = auto()

    # Layouts.

    #: The layout of the result does not follow that of the input.
    SETS_LAYOUT = auto()
    #: Fails on some strides.
    NEEDS_STRIDES = auto()
    #: Loses precision on an input in channels-last.
    IMPRECISE_IN_CHANNELS_LAST = auto()
    #: A library's conv or linear layer. Its fake kernel is missing or wrong, so its result is inferred through ATen.
    LIBRARY_LAYER = auto()
    #: A library's conv whose result is always in channels-last.
    CHANNELS_LAST_RESULT = auto()

    # Values.

    #: Computes each element from the elements at the same position, though torch does not tag it as pointwise.
    ELEMENTWISE = auto()
    #: A matrix product.
    MATMUL = auto()
    #: Gives finite results for finite operands, short of overflow.
    KEEPS_FINITE = auto()
    #: Jumps at certain values, so that the last bit of an operand can change the result by a whole step.
    STEP = auto()
    #: Compares its operands.
    COMPARISON = auto()


@dataclass(frozen=True)
class OpTable:
    """What is known about the ops of one namespace. Each string is a list of names, separated by spaces.

    An op in a namespace that has a table is trusted to do only what its schema and its traits say.
    """

    namespace: str
    traits: dict[Trait, str] = field(default_factory=dict)
    #: For each op, the arguments that it writes, other than the first of an in-place op and any `out`.
    written_arguments: dict[str, str] = field(default_factory=dict)
    #: The prefixes that the names of its kernels put before the plain name of an op.
    kernel_prefixes: str = ""
    #: The arguments through which a kernel is told to apply a further op to its result.
    epilogue_arguments: str = ""
    #: ATen's name for each such op that the library calls something else.
    epilogue_names: dict[str, str] = field(default_factory=dict)
    #: What to tell someone whose build of torch lacks one of these ops, if a newer torch is not the cure.
    when_missing: str = ""
