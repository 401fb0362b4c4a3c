package main

import (
	"encoding/binary"
	"errors"
	"hash/crc64"
	"iter"
)

// A slot is a CRC of the rest, the key's and the value's lengths in one byte
// each, and then the key and the value. An empty key marks a free slot.
const (
	slotSize   = 256
	headerSize = 8 + 2
)

var (
	crcTable = crc64.MakeTable(crc64.ECMA)

	errEntrySize = errors.New("a key must not be empty, and with its value must fit in 246 bytes")
)

// pack fills slot with an entry, which must fit.
func pack(slot []byte, key, value string) {
	slot[8], slot[9] = byte(len(key)), byte(len(value))
	copy(slot[headerSize:], key+value)
	binary.LittleEndian.PutUint64(slot, crc64.Checksum(slot[8:], crcTable))
}

// unpack returns the entry in slot, unless that is torn.
func unpack(slot []byte) (key, value string, ok bool) {
	keyEnd := headerSize + int(slot[8])
	end := keyEnd + int(slot[9])
	if end > slotSize || binary.LittleEndian.Uint64(slot) != crc64.Checksum(slot[8:], crcTable) {
		return "", "", false
	}
	return string(slot[headerSize:keyEnd]), string(slot[keyEnd:end]), true
}

// probe yields the offsets at which key may be in a table of size bytes, in the
// order to try. Entries never move or leave, so a free slot ends the search.
func probe(key string, size int) iter.Seq[int] {
	return func(yield func(int) bool) {
		slots, hash := uint64(size/slotSize), crc64.Checksum([]byte(key), crcTable)
		for i := range slots {
			if !yield(int((hash%slots+i)%slots) * slotSize) {
				return
			}
		}
	}
}
