// Package roce encodes and decodes RoCEv2 packets.
//
// Throughout, a packet runs from its base transport header (BTH) to the end of
// its padding. The invariant CRC (ICRC) that follows it on a network is the
// business of a [Flow].
package roce

import "time"

// Port is the UDP port of RoCEv2.
const Port = 4791

// Sizes, in bytes.
const (
	BTHLen  = 12
	ICRCLen = 4
	// MaxHeaderLen is the most that precedes a payload.
	MaxHeaderLen = BTHLen + rethLen + immLen
	// The bounds of the path MTU, the largest payload on a network.
	MinMTU = 256
	MaxMTU = 4096

	rethLen      = 16
	aethLen      = 4
	dethLen      = 8
	immLen       = 4
	atomicLen    = 28
	atomicAckLen = 8
	cnpLen       = 16
)

const mask24 = 1<<24 - 1

// A PSN is a 24-bit packet sequence number.
type PSN uint32

// Add returns the PSN that is n after p.
func (p PSN) Add(n uint32) PSN { return (p + PSN(n)) & mask24 }

// Sub returns how far p is ahead of q, negative if it is behind.
func (p PSN) Sub(q PSN) int32 { return int32((p-q)<<8) >> 8 }

// Syndromes of the acknowledgement header.
const (
	SyndromeAck        = 0x1f // an ACK with no credit count
	SyndromeRNR        = 0x20 // the low five bits are the code of an RNRDelay
	NakSequence        = 0x60
	NakInvalidRequest  = 0x61
	NakRemoteAccess    = 0x62
	NakRemoteOperation = 0x63
)

// RNRDelay returns the wait that the low five bits of code stand for in a
// receiver-not-ready NAK: 10 µs for 1, rising to 491.52 ms for 31 and
// 655.36 ms for 0.
func RNRDelay(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch code &= 31; code {
	case 0:
		return unit << 16
	case 1:
		return unit
	}
	return time.Duration(2+code&1) * unit << (code/2 - 1)
}

// AckTimeout returns the local ACK timeout that the low five bits of code
// stand for: 4.096 µs times two to that power. Zero, which means no timeout,
// gives zero.
func AckTimeout(code uint8) time.Duration {
	if code &= 31; code == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << code
}
