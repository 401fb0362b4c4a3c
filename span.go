package verbena

import (
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Span is a range of local memory under its key: what a request reads or
// fills. Get one from a [Region]. The zero Span is empty, and requests skip it.
type Span struct {
	mem  *driver.Memory
	addr uint64
	len  int
	key  uint32
}

// KeySpan returns the span of n bytes at addr under a local key that the
// application manages itself. Nothing keeps the key or the memory alive for a
// posted request, and a wrong one completes with StatusLocalProtection.
func KeySpan(key uint32, addr uint64, n int) Span { return Span{addr: addr, len: n, key: key} }

// Len returns the span's size in bytes.
func (s Span) Len() int { return s.len }

// Addr returns the address of the span's first byte in requests.
func (s Span) Addr() uint64 { return s.addr }

// Key returns the span's local key.
func (s Span) Key() uint32 { return s.key }

// Slice returns bytes i to j of s. Like s[i:j], it panics if the bounds are out of range.
func (s Span) Slice(i, j int) Span {
	if i < 0 || j < i || j > s.len {
		panic(boundsError{i, j, s.len})
	}
	s.addr += uint64(i)
	s.len = j - i
	return s
}

type boundsError struct{ i, j, len int }

func (e boundsError) Error() string {
	return fmt.Sprintf("verbena: slice bounds [%d:%d] out of range with length %d", e.i, e.j, e.len)
}

func (s Span) region() *Region {
	if s.mem == nil {
		return nil
	}
	r, _ := s.mem.Owner.(*Region)
	return r
}

// Bytes returns the span's memory. It is nil unless that lies within one buffer of an open region.
func (s Span) Bytes() []byte {
	r := s.region()
	if r == nil || s.mem.Closed() {
		return nil
	}
	off, n := s.addr-r.addr, uint64(s.len)
	for _, b := range r.buffers {
		size := uint64(len(b))
		if off <= size && n <= size-off {
			return b[off : off+n : off+n]
		}
		if off < size {
			break
		}
		off -= size
	}
	return nil
}

// Remote returns the span as a peer names it. The peer's key still opens the
// whole region: a [Window] opens only a part.
func (s Span) Remote() Remote {
	key := s.key
	if r := s.region(); r != nil {
		key = r.rkey
	}
	return Remote{Addr: s.addr, Len: uint64(s.len), Key: key}
}

// A Remote is a range of a peer's memory. It is a capability: whoever is
// connected to its PD and knows it has its rights.
type Remote struct {
	Addr uint64 `json:"addr"`
	// Len is checked on this side: a longer transfer is refused with ErrInvalid,
	// and the QP stays usable. The peer checks its own key whatever Len says.
	Len uint64 `json:"len"`
	Key uint32 `json:"key"`
}

// Slice returns bytes i to j of r. Since r's length is the peer's word, bounds
// that are out of range do not panic: they give the zero Remote, which has room for nothing.
func (r Remote) Slice(i, j int) Remote {
	if i < 0 || j < i || uint64(j) > r.Len {
		return Remote{}
	}
	return Remote{Addr: r.Addr + uint64(i), Len: uint64(j - i), Key: r.Key}
}

// RemoteSize is the length of a marshalled [Remote].
const RemoteSize = 21

const remoteVersion = 1

// AppendBinary appends r in a format that will not change: the version byte 1,
// then Addr, Len and Key, big-endian.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	b = append(b, remoteVersion)
	b = binary.BigEndian.AppendUint64(b, r.Addr)
	b = binary.BigEndian.AppendUint64(b, r.Len)
	return binary.BigEndian.AppendUint32(b, r.Key), nil
}

// MarshalBinary returns what AppendBinary appends. It never fails.
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(make([]byte, 0, RemoteSize)) }

// UnmarshalBinary reads a marshalled Remote. Zeros may follow it, as they do in private data.
func (r *Remote) UnmarshalBinary(b []byte) error {
	if err := checkMarshalled(b, remoteVersion, RemoteSize); err != nil {
		return wrap("unmarshal Remote", err)
	}
	*r = Remote{Addr: binary.BigEndian.Uint64(b[1:]), Len: binary.BigEndian.Uint64(b[9:]), Key: binary.BigEndian.Uint32(b[17:])}
	return nil
}

func checkMarshalled(b []byte, version byte, size int) error {
	if len(b) < size {
		return driver.Invalid("have %d bytes, need %d", len(b), size)
	}
	if b[0] == 0 {
		return driver.Invalid("unknown version 0, as when the peer sent no private data")
	}
	if b[0] != version {
		return driver.Invalid("unknown version %d", b[0])
	}
	for _, c := range b[size:] {
		if c != 0 {
			return driver.Invalid("other data follows its %d bytes", size)
		}
	}
	return nil
}

func (s Span) driver() driver.Span {
	return driver.Span{Mem: s.mem, Addr: s.addr, Len: s.len, Key: s.key}
}
