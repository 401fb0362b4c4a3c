package roce

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/sig"
)

var le = binary.LittleEndian

// seed is the CRC register after the eight 0xff bytes that begin every ICRC.
var seed = sig.UpdateIEEE(^uint32(0), []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff})

// A Flow computes the ICRC of the packets from one UDP endpoint to another.
// It takes IPv4 packets to have DF set and no options. It is safe for concurrent
// use.
//
// Its methods take a datagram: a packet of at least BTHLen bytes, followed by
// the ICRC.
type Flow struct {
	// masked is the IP and UDP headers, with ones in the fields that routers may
	// change, and room for the BTH.
	masked [ipv6Len + udpLen + BTHLen]byte
	ipLen  uint8
}

// NewFlow returns the flow from src to dst.
func NewFlow(src, dst netip.AddrPort) Flow {
	var f Flow
	m := &f.masked
	f.ipLen = uint8(putIP((*[ipv6Len]byte)(m[:]), src.Addr(), dst.Addr(), 0))
	if f.ipLen == ipv4Len {
		m[1], m[8], m[10], m[11] = 0xff, 0xff, 0xff, 0xff
	} else {
		m[0], m[1], m[2], m[3], m[7] = 0x6f, 0xff, 0xff, 0xff, 0xff
	}
	be.PutUint64(m[f.ipLen:], uint64(src.Port())<<48|uint64(dst.Port())<<32|0xffff)
	return f
}

func (f *Flow) icrc(pkt []byte, id uint16) uint32 {
	m := f.masked
	n := uint16(udpLen + len(pkt) + ICRCLen)
	if f.ipLen == ipv4Len {
		be.PutUint16(m[2:], ipv4Len+n)
		be.PutUint16(m[4:], id)
	} else {
		be.PutUint16(m[4:], n)
	}
	udp := (*[udpLen + BTHLen]byte)(m[f.ipLen:])
	be.PutUint16(udp[4:], n)
	*(*[BTHLen]byte)(udp[udpLen:]) = [BTHLen]byte(pkt)
	udp[udpLen+4] = 0xff
	reg := sig.UpdateIEEE(seed, m[:int(f.ipLen)+len(udp)])
	return ^sig.UpdateIEEE(reg, pkt[BTHLen:])
}

// Seal writes the ICRC of a datagram that will leave with the given IPv4 ID.
func (f *Flow) Seal(datagram []byte, id uint16) {
	n := len(datagram) - ICRCLen
	le.PutUint32(datagram[n:], f.icrc(datagram[:n], id))
}

// Verify checks the ICRC of a datagram of any length, and returns its IPv4 ID.
//
// A socket cannot see the ID, which the ICRC covers, so Verify solves for it.
// That leaves 16 of the 32 bits as a check. A right guess saves the solving.
func (f *Flow) Verify(datagram []byte, guess uint16) (id uint16, ok bool) {
	n := len(datagram) - ICRCLen
	if n < BTHLen || n&3 != 0 || n >= 4*len(inverses) {
		return 0, false
	}
	diff := f.icrc(datagram[:n], guess) ^ le.Uint32(datagram[n:])
	if diff == 0 || f.ipLen != ipv4Len {
		return guess, diff == 0
	}
	// The CRC is linear: diff is the error in the ID, shifted through all the
	// bytes from there on. Undo the shift, and nothing else may remain.
	diff = multiply(diff, inverse(n))
	return guess ^ bits.ReverseBytes16(uint16(diff)), diff>>16 == 0
}

// Polynomials modulo that of the CRC, with x⁰ in the top bit.
const (
	polynomial = 0xedb88320
	one        = 1 << 31
	inverseOfX = (polynomial^one)<<1 | 1
)

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ polynomial&-(b&1)
	}
	return product
}

// inverses caches inverse for every length that UDP carries.
var inverses [1 << 16 / 4]atomic.Uint32

// inverse returns the factor that runs the register backwards from the end of a
// packet of n bytes to the IPv4 ID.
func inverse(n int) uint32 {
	if v := inverses[n/4].Load(); v != 0 {
		return v
	}
	const idOffset = 4
	v, square := uint32(one), uint32(inverseOfX)
	for e := 8 * (ipv4Len - idOffset + udpLen + n); e != 0; e >>= 1 {
		if e&1 != 0 {
			v = multiply(v, square)
		}
		square = multiply(square, square)
	}
	inverses[n/4].Store(v)
	return v
}
