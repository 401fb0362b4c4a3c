// Package shm carries packets between the devices of one user on one host, and
// within a device.
//
// A sender makes a ring in a sealed memfd and passes it over a Unix socket,
// which then serves as the doorbell and tells of the peer's death. Two peers
// thus share two sockets and two rings, however many QPs they have. Devices
// find each other by abstract socket names, which vanish with their owner, and
// nothing ever waits for an answer from a peer.
//
// A peer can write to a ring at any time, so each word is read once and checked.
package shm

import (
	"errors"
	"net/netip"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// version is in every name. It changes with any change to what peers share.
const version = "1"

// ErrClosed is the result of using a closed device.
var ErrClosed = errors.New("device is closed")

// MTU is the largest payload of a packet in a ring.
const MTU = 32 << 10

const (
	line      = 64
	page      = 4096
	slotCount = 1024
	slotBytes = line - 8
	dataBytes = 1 << 20
	ringBytes = page + slotCount*line + dataBytes
	maxRecord = MTU + 2*line // with transport headers and an envelope
)

// A ring is one direction of a channel. Each record takes a slot, and its bytes
// are in the slot if they fit and in data if not. A slot's word never holds
// payload, so old bytes cannot pass for a record.
type ring struct {
	// Go's nil checks read the first byte, so that line must never change.
	_ [2 * line]byte
	// The fields that change at different times are two lines apart, since
	// processors fetch lines in pairs.
	consumed atomic.Uint64 // slots<<32 | data bytes; the writer looks only when out of room
	_        [2*line - 8]byte
	asleep   atomic.Uint64 // the reader wants the doorbell for a record
	_        [2*line - 8]byte
	starved  atomic.Uint64 // the writer wants the doorbell for room
	_        [2*line - 8]byte
	epoch    atomic.Uint64 // the writer's grants of other epochs are revoked
	busy     atomic.Int64  // the reader's copies in progress under those grants
	_        [page - 8*line - 16]byte

	slots [slotCount]slot
	data  [dataBytes]byte
}

type slot struct {
	word  uint64 // length<<40 | kind<<32 | lap, where the first lap is 1
	bytes [slotBytes]byte
}

// A kind says what a record holds.
type kind uint8

const (
	kindPacket    kind = iota
	kindDatagram       // an envelope and a packet
	kindForwarded      // the same, from the network
	kindGrant          // a grantRecord
)

// lapsBefore is what the slot for record pos holds until that record is written.
func lapsBefore(pos uint64) uint32 { return uint32(pos / slotCount) }

// place finds the n bytes of the record that follows data position at. They end
// on a line, which aligns a full payload whatever headers come before it.
func (r *ring) place(at uint32, n int) (b []byte, next uint32) {
	size := uint32(n+line-1) &^ (line - 1)
	if left := dataBytes - at%dataBytes; size > left {
		at += left
	}
	end := int(at%dataBytes + size)
	return r.data[end-n : end : end], at + size
}

// An envelope carries a packet's addresses.
type envelope struct {
	to, from       [16]byte
	kin, congested uint8
	_              [2]byte
}

const envelopeBytes = 36

func (e *envelope) put(b []byte) []byte {
	*mem.As[envelope](b) = *e
	return b[envelopeBytes:]
}

func (e *envelope) source(k link.Kind, peer uint64) link.Source {
	return link.Source{
		Kind: k, Peer: peer, Kin: e.kin != 0, Congested: e.congested != 0,
		Local: netip.AddrFrom16(e.to).Unmap(), Remote: netip.AddrFrom16(e.from).Unmap(),
	}
}

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}
