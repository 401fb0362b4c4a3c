// Package rping speaks the protocol of rdma-core's rping.
//
// In one ping the client advertises a buffer of text, which the server reads,
// and then a second buffer, to which the server writes the text back. The server
// answers each advertisement with a message of the same size, once it has done its part.
package rping

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena"
)

// The sizes of a ping's text, with its final zero. An rping server needs -S for
// one above DefaultSize.
const (
	MinSize     = 32
	DefaultSize = 64
	MaxSize     = 65535
)

const (
	advertSize = 16
	// patience bounds each wait for the peer, since one that vanishes may not be noticed otherwise.
	patience = 30 * time.Second
)

// The failures of a peer that is there.
var (
	ErrProtocol = errors.New("the peer does not speak rping")
	ErrMismatch = errors.New("the echo differs from the ping")
)

// ConnConfig returns the configuration for either side's connection.
func ConnConfig() *verbena.ConnConfig {
	// The receives are larger than any message of rping's, so that a wrong one can be named.
	return &verbena.ConnConfig{MaxMessage: 1024, ReadDepth: 1}
}

func putAdvert(r verbena.Remote) []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, advertSize), r.Addr)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, r.Key), uint32(r.Len))
}

func parseAdvert(b []byte) (verbena.Remote, error) {
	if len(b) != advertSize {
		return verbena.Remote{}, fmt.Errorf("%w: it sent a message of %d bytes, not %d", ErrProtocol, len(b), advertSize)
	}
	return verbena.Remote{
		Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:]), Len: uint64(binary.BigEndian.Uint32(b[12:])),
	}, nil
}

func receive(ctx context.Context, conn *verbena.Conn) (verbena.Remote, error) {
	var b [1024]byte
	n, err := conn.Receive(ctx, b[:])
	if err != nil {
		return verbena.Remote{}, err
	}
	return parseAdvert(b[:n])
}

// patiently runs one ping.
func patiently(ctx context.Context, ping func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := ping(limited)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return fmt.Errorf("%w for %v", verbena.ErrNoAnswer, patience)
	}
	return err
}

// A Client pings over one connection.
type Client struct {
	conn       *verbena.Conn
	text, echo *verbena.Region
	pings      int
}

// NewClient prepares pings of size bytes. Its memory lasts as long as conn's PD.
func NewClient(conn *verbena.Conn, size int) (c *Client, err error) {
	if size < MinSize || size > MaxSize {
		return nil, fmt.Errorf("a ping's size must be from %d to %d, not %d", MinSize, MaxSize, size)
	}
	c, pd := &Client{conn: conn}, conn.QP().PD()
	if c.text, err = pd.Register(make([]byte, size), verbena.RemoteRead); err == nil {
		c.echo, err = pd.Register(make([]byte, size), verbena.RemoteWrite)
	}
	return c, err
}

// Ping makes one ping, checks the echo, and returns how long it took.
func (c *Client) Ping(ctx context.Context) (time.Duration, error) {
	text, echo := c.text.Bytes(), c.echo.Bytes()
	compose(text, c.pings)
	c.pings++
	for i := range echo {
		echo[i] = ^text[i]
	}
	start := time.Now()
	err := patiently(ctx, func(ctx context.Context) error {
		for _, r := range []*verbena.Region{c.text, c.echo} {
			if err := c.conn.Send(ctx, putAdvert(r.Remote())); err != nil {
				return err
			}
			if _, err := receive(ctx, c.conn); err != nil {
				return err
			}
		}
		return nil
	})
	took := time.Since(start)
	if err == nil && !bytes.Equal(text, echo) {
		err = ErrMismatch
	}
	return took, err
}

// compose writes the text that rping would, so that its -v shows the usual lines.
func compose(text []byte, ping int) {
	const first, letters = 'A', 'z' - 'A' + 1
	rest := text[copy(text, fmt.Sprintf("rdma-ping-%d: ", ping)):]
	for i := range rest {
		rest[i] = byte(first + (ping+i)%letters)
	}
	text[len(text)-1] = 0
}

// Serve answers pings until the client disconnects, and returns their number.
// A client that leaves in the middle of one is an error.
func Serve(ctx context.Context, conn *verbena.Conn) (pings int, err error) {
	buf, err := conn.QP().PD().Register(make([]byte, MaxSize), verbena.LocalWrite)
	if err != nil {
		return 0, err
	}
	defer buf.Close()
	for between := false; ; {
		err := patiently(ctx, func(ctx context.Context) error {
			between = true
			source, err := receive(ctx, conn)
			if err != nil {
				return err
			}
			between = false
			if err := echo(ctx, conn, buf, source); err != nil {
				return err
			}
			// The client may leave as soon as it has this, before it acknowledges.
			pings, between = pings+1, true
			return goAhead(ctx, conn)
		})
		if between && errors.Is(err, verbena.ErrDisconnected) {
			return pings, nil
		} else if err != nil {
			return pings, err
		}
	}
}

func goAhead(ctx context.Context, conn *verbena.Conn) error {
	return conn.Send(ctx, make([]byte, advertSize))
}

func echo(ctx context.Context, conn *verbena.Conn, buf *verbena.Region, source verbena.Remote) error {
	if source.Len > MaxSize {
		return fmt.Errorf("%w: its ping has %d bytes, and the most is %d", ErrProtocol, source.Len, MaxSize)
	}
	text := buf.Slice(0, int(source.Len))
	if err := conn.Read(ctx, text, source); err != nil {
		return err
	}
	if end := bytes.IndexByte(text.Bytes(), 0); end >= 0 {
		text = text.Slice(0, end+1)
	}
	if err := goAhead(ctx, conn); err != nil {
		return err
	}
	sink, err := receive(ctx, conn)
	if err != nil {
		return err
	}
	return conn.Write(ctx, text, sink)
}
