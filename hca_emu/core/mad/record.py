"""Wire layouts, declared as classes whose fields follow one another from the first bit."""

import copy
from typing import Any, ClassVar, Generic, Self, TypeVar

from ...errors import Refusal, check_range

T = TypeVar("T")


class Field(Generic[T]):
    """`components` is how many bits of an SA component mask it takes."""

    def __init__(self, width: int, components: int = 1) -> None:
        self.width, self.components = width, components
        self.mask = (1 << width) - 1
        self.name = ""
        self.shift = self.component_mask = 0

    def __get__(self, record: "Record", owner: type) -> T:
        raise NotImplementedError

    def __set__(self, record: "Record", value: T) -> None:
        raise AttributeError(f"a record cannot change: use replace({self.name}=...)")

    def encode(self, what: str, value: Any) -> int:
        raise NotImplementedError


class Bits(Field[int]):
    """An unsigned big-endian field of `width` bits. `components` is how many bits of an SA component mask it takes."""

    def __get__(self, record: "Record", owner: type) -> int:
        return record._bits >> self.shift & self.mask

    def encode(self, what: str, value: Any) -> int:
        """Check a value, and return its bits.

        :meta private:
        """
        if isinstance(value, int) and 0 <= value <= self.mask:
            return value
        return check_range(what, self.name, value, 0, self.mask)


class Reserved(Bits):
    """Reserved bits, which `Record.fields` leaves out."""


class Octets(Field[bytes]):
    """A field of `size` bytes. Shorter values are padded with zeros."""

    def __init__(self, size: int) -> None:
        super().__init__(8 * size)
        self.size = size

    def __get__(self, record: "Record", owner: type) -> bytes:
        return (record._bits >> self.shift & self.mask).to_bytes(self.size)

    def encode(self, what: str, value: Any) -> int:
        """Check a value, and return its bits.

        :meta private:
        """
        if not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"cannot {what}: {self.name} must be bytes, not {type(value).__name__}")
        if (length := len(bytes(value))) > self.size:
            raise Refusal(what, f"{self.name} has {length} bytes, and there is room for {self.size}", "shorten it")
        return int.from_bytes(value) << 8 * (self.size - length)


class Record:
    """An immutable attribute or header. Fields that are not given are zero.

    A subclass lays out the fields of its bases, in order, and then its own. `given` is the SA component mask of the
    fields that were named in making it, so a record is also a query.

    Declare an attribute of your own as a subclass with `Bits`, `Octets` and `Reserved` fields, and the class keywords
    `mgmt_class` and `attribute`.

    Raises:
        TypeError: A keyword is no field, or its value has the wrong type.
        Refusal: A value does not fit into its field.
    """

    __slots__ = ("_bits", "given")
    mgmt_class: ClassVar[int] = 0
    attribute: ClassVar[int] = 0
    size: ClassVar[int] = 0
    layout: ClassVar[dict[str, Field[Any]]] = {}
    known: ClassVar[dict[tuple[int, int], type["Record"]]] = {}  # by class and attribute

    def __init_subclass__(cls, mgmt_class: int = 0, attribute: int = 0) -> None:
        declared = [item for base in cls.__bases__ for item in getattr(base, "layout", {}).items()]
        declared += [(name, field) for name, field in vars(cls).items() if isinstance(field, Field)]
        if taken := [name for name, _ in declared if hasattr(Record, name)]:
            raise TypeError(f"{cls.__name__} cannot have a field {taken[0]!r}: Record uses that name")
        shift, component = sum(field.width for _, field in declared), 0
        if shift % 8:
            raise TypeError(f"{cls.__name__} has {shift} bits, which is not a whole number of bytes")
        cls.mgmt_class, cls.attribute, cls.size, cls.layout = mgmt_class, attribute, shift // 8, {}
        for name, template in declared:
            cls.layout[name] = field = copy.copy(template)
            shift -= field.width
            field.name, field.shift, field.component_mask = name, shift, (1 << field.components) - 1 << component
            component += field.components
            setattr(cls, name, field)
        if attribute:
            Record.known[mgmt_class, attribute] = cls

    def __init__(self, **fields: int | bytes) -> None:
        self._bits = self.given = 0
        self._fill(fields)

    def _fill(self, fields: dict[str, int | bytes]) -> None:
        layout, what, value, given = self.layout, f"make a {type(self).__name__}", self._bits, self.given
        for name, content in fields.items():
            if (field := layout.get(name)) is None:
                raise TypeError(f"cannot {what}: it has no field {name!r}; it has {', '.join(self.fields())}")
            value = value & ~(field.mask << field.shift) | field.encode(what, content) << field.shift
            given |= field.component_mask
        self._bits, self.given = value, given

    @classmethod
    def unpack(cls, data: bytes, given: int = 0) -> Self:
        """Read a record from the start of `data`. Missing bytes count as zeros, and `given` is its component mask."""
        record = cls.__new__(cls)
        record._bits, record.given = int.from_bytes(data[: cls.size].ljust(cls.size, b"\0")), given
        return record

    def __bytes__(self) -> bytes:
        return self._bits.to_bytes(self.size)

    def replace(self, **fields: int | bytes) -> Self:
        """Return a copy with these fields changed, and added to the component mask."""
        record = type(self).__new__(type(self))
        record._bits, record.given = self._bits, self.given
        record._fill(fields)
        return record

    def fields(self) -> dict[str, Any]:
        """Return the value of each field that is not reserved, by name."""
        return {name: getattr(self, name) for name, field in self.layout.items() if not isinstance(field, Reserved)}

    def given_fields(self) -> list[str]:
        """Return the names of the fields in the component mask."""
        return [name for name, field in self.layout.items() if field.component_mask & self.given]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._bits == self._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    def __repr__(self) -> str:
        shown = {name: value.rstrip(b"\0") if type(value) is bytes else value for name, value in self.fields().items()}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items() if value)})"
