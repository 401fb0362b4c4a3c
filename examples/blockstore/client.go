package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

// Block 0 holds magic and then the file's length. The file starts at block 1.
const magic = "verbena blockstore 1\n"

type client struct {
	conn  *verbena.Conn
	dek   *mkey.DEK
	key   *mkey.Key
	plain *verbena.Region // no peer has any right to it
}

func withClient(do func(context.Context, *client) error) func(context.Context, *verbena.PD, string, string) error {
	return func(ctx context.Context, pd *verbena.PD, address, keyFile string) error {
		secret, err := os.ReadFile(keyFile)
		if err != nil {
			return err
		}
		var c client
		c.dek, err = mkey.NewDEK(pd, secret, nil)
		if clear(secret); err != nil {
			return fmt.Errorf("%s: %w", keyFile, err)
		}
		if c.key, err = mkey.New(pd, mkey.CryptoAndSignature); err != nil {
			return err
		}
		if c.plain, err = pd.Alloc(batch*blockSize, verbena.LocalWrite); err != nil {
			return err
		}
		if c.conn, err = pd.Dial(ctx, address, nil); err != nil {
			return err
		}
		return do(ctx, &c)
	}
}

// move has the server store or load the blocks that hold the buffer's first n bytes.
func (c *client) move(ctx context.Context, store bool, first uint32, n int) error {
	access := verbena.RemoteWrite
	if store {
		access = verbena.RemoteRead
	}
	configure, records, err := c.key.Configure(mkey.Config{
		Spans:  []verbena.Span{c.plain.Slice(0, (n+blockSize-1)/blockSize*blockSize)},
		Access: access,
		XTS:    &mkey.XTS{DEK: c.dek, BlockSize: blockSize, Tweak: uint64(first)},
		Blocks: &mkey.Blocks{Wire: crc},
	})
	if err != nil {
		return err
	}
	ask := request{Store: store, First: first, Records: records.Remote()}
	if err := c.conn.Do(ctx, configure, verbena.Request{Op: verbena.OpSend, Inline: ask.marshal()}); err != nil {
		return err
	}
	answer := make([]byte, 1024)
	size, err := c.conn.Receive(ctx, answer)
	switch {
	case err != nil:
		return err
	case size > 0:
		return fmt.Errorf("the server says: %s", answer[:size])
	}
	// Shut the server out first, so that the check covers all that it wrote.
	if err := c.conn.Do(ctx, c.key.Invalidate()); err != nil {
		return err
	}
	return check(c.key, first)
}

func (c *client) putHeader(ctx context.Context, header []byte) error {
	clear(c.plain.Bytes()[:blockSize])
	copy(c.plain.Bytes(), header)
	return c.move(ctx, true, 0, blockSize)
}

// put replaces the stored file. If it stops half way, the store holds none.
func (c *client) put(ctx context.Context, in io.Reader) error {
	if err := c.putHeader(ctx, nil); err != nil {
		return err
	}
	var length uint64
	for buf := c.plain.Bytes(); length%uint64(len(buf)) == 0; {
		n, err := io.ReadFull(in, buf)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if length/blockSize+batch >= math.MaxUint32 {
			return errors.New("the file is too long")
		}
		clear(buf[n:])
		if err := c.move(ctx, true, uint32(1+length/blockSize), n); err != nil {
			return err
		}
		length += uint64(n)
	}
	return c.putHeader(ctx, binary.BigEndian.AppendUint64([]byte(magic), length))
}

// get writes out the stored file, and stops before a batch with a damaged block.
func (c *client) get(ctx context.Context, out io.Writer) error {
	buf := c.plain.Bytes()
	if err := c.move(ctx, false, 0, blockSize); err != nil {
		return err
	}
	if !bytes.HasPrefix(buf, []byte(magic)) {
		return errors.New("the store holds no whole file under this key")
	}
	length := binary.BigEndian.Uint64(buf[len(magic):])
	for done := uint64(0); done < length; done += uint64(len(buf)) {
		n := int(min(length-done, uint64(len(buf))))
		if err := c.move(ctx, false, uint32(1+done/blockSize), n); err != nil {
			return err
		}
		if _, err := out.Write(buf[:n]); err != nil {
			return err
		}
	}
	return nil
}
