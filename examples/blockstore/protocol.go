package main

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

const (
	blockSize = 4096
	// A record is a block as it travels and as it is stored: ciphertext, then its CRC32C.
	recordSize = blockSize + 4
	// batch is the most blocks in one request.
	batch = 256
)

var crc = mkey.Field{Type: mkey.CRC32C, BlockSize: blockSize}

// A request asks the server to fetch records from the client's key, or to
// deliver them there. The answer is an error's text, or empty.
type request struct {
	Store   bool
	First   uint32
	Records verbena.Remote
}

func (r request) blocks() int { return int(r.Records.Len / recordSize) }

func (r request) marshal() []byte {
	b, _ := binary.Append(nil, binary.BigEndian, r)
	return b
}

func parseRequest(b []byte) (r request, err error) {
	if _, err := binary.Decode(b, binary.BigEndian, &r); err != nil {
		return r, fmt.Errorf("bad request: %w", err)
	}
	if n := r.Records.Len; n == 0 || n%recordSize != 0 || n > batch*recordSize {
		return r, fmt.Errorf("bad request: %d bytes are not 1 to %d records", n, batch)
	}
	return r, nil
}

// check names the block in which a key has met a wrong CRC, if it has.
func check(key *mkey.Key, first uint32) error {
	err := key.Check()
	if bad, ok := errors.AsType[*mkey.SignatureError](err); ok {
		return fmt.Errorf("block %d is damaged: %w", int64(first)+bad.Offset/recordSize, err)
	}
	return err
}
