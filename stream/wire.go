package stream

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

// The formats here are those of docs/stream.md.
const (
	magic   = "VBST"
	version = 1

	// boardSize is the part of an inbox that comes before its ring.
	boardSize = 4096
	// noticeDepth is how many receives each side keeps posted.
	noticeDepth = 64
)

// A role is a side of the handshake. It keeps an echo from passing for an answer.
type role byte

const (
	dialer   role = 'D'
	acceptor role = 'A'
)

func (r role) other() role { return dialer + acceptor - r }

// hello returns the private data that offers an inbox.
func hello(r role, inbox verbena.Remote) []byte {
	b, _ := inbox.AppendBinary(append([]byte(magic), version, byte(r))) // never fails
	return b
}

// otherVersion returns an error if data is a hello of another version.
func otherVersion(data []byte) error {
	if rest, ok := bytes.CutPrefix(data, []byte(magic)); ok && len(rest) > 0 && rest[0] != version {
		return fmt.Errorf("%w: the peer speaks version %d, not %d", ErrHandshake, rest[0], version)
	}
	return nil
}

// parseHello returns the inbox that a peer in role r offers.
func parseHello(r role, data []byte) (inbox verbena.Remote, err error) {
	if err := otherVersion(data); err != nil {
		return inbox, err
	}
	rest, ok := bytes.CutPrefix(data, append([]byte(magic), version, byte(r)))
	if !ok || len(rest) < verbena.RemoteSize || inbox.UnmarshalBinary(rest[:verbena.RemoteSize]) != nil {
		return inbox, fmt.Errorf("%w: the peer is an RDMA program, but not a stream", ErrHandshake)
	}
	if inbox.Len < boardSize+minWindow || inbox.Len > boardSize+maxWindow {
		return inbox, fmt.Errorf("%w: the peer offers an inbox of %d bytes", ErrHandshake, inbox.Len)
	}
	return inbox, nil
}

// The flags of a status.
const (
	flagFinished = 1 << iota // sent is final
	flagClosed               // nothing more will be read
	flagWatching             // the board is read, so notices are needed only as asked
	flagDrained              // Read has returned io.EOF
)

// A status is all that one side tells the other. Every field only grows, so a
// later status stands for all earlier ones.
type status struct {
	sent, consumed uint64 // bytes of the stream, each way
	// A watching side wants a notice once the other's sent reaches wakeData, or
	// its consumed reaches wakeRoom.
	wakeData, wakeRoom uint64
	notices            uint32 // received, with their buffers posted again
	flags              uint32
}

const statusSize = 48

func (s *status) put(b []byte) {
	for i, word := range [...]uint64{s.sent, s.consumed, s.wakeData, s.wakeRoom, uint64(s.notices) | uint64(s.flags)<<32} {
		binary.LittleEndian.PutUint64(b[8*i:], word)
	}
	binary.LittleEndian.PutUint64(b[40:], checkWord(b))
}

// parseStatus returns false for a status that was read while it was being written.
func parseStatus(b *[statusSize]byte) (status, bool) {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }
	s := status{word(0), word(1), word(2), word(3), uint32(word(4)), uint32(word(4) >> 32)}
	return s, word(5) == checkWord(b[:])
}

func checkWord(b []byte) (h uint64) {
	for i := 0; i < 40; i += 8 {
		h = (h ^ binary.LittleEndian.Uint64(b[i:])) * 0x9e3779b97f4a7c15
		h ^= h >> 32
	}
	return h
}

// limits are the most that a peer can truthfully claim.
type limits struct {
	sent, consumed uint64
	notices        uint32
}

// merge takes in a status from the peer, which may be older than s. It changes
// nothing if that cannot be true.
func (s *status) merge(n status, most limits) error {
	switch {
	case n.sent > most.sent:
		return fmt.Errorf("%w: it sent %d bytes where %d fit", ErrProtocol, n.sent, most.sent)
	case n.consumed > most.consumed:
		return fmt.Errorf("%w: it read %d bytes of %d", ErrProtocol, n.consumed, most.consumed)
	case int32(n.notices-most.notices) > 0:
		return fmt.Errorf("%w: it got %d notices of %d", ErrProtocol, n.notices, most.notices)
	case s.flags&flagFinished != 0 && n.sent > s.sent, n.flags&flagFinished != 0 && n.sent < s.sent:
		return fmt.Errorf("%w: it sent past the end of the stream", ErrProtocol)
	}
	s.sent, s.consumed = max(s.sent, n.sent), max(s.consumed, n.consumed)
	s.wakeData, s.wakeRoom = max(s.wakeData, n.wakeData), max(s.wakeRoom, n.wakeRoom)
	if most.notices-n.notices < most.notices-s.notices {
		s.notices = n.notices
	}
	s.flags |= n.flags
	return nil
}
