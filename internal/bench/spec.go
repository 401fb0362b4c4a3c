// Package bench measures bandwidth and latency through the public API, and
// checks the bytes that arrive.
//
// A client leads and a server follows. They agree on each step over a control
// connection, and move data over lanes of their own. A measurement is a warm-up
// and then rounds of a tenth of a second. Between rounds the clock stops, and
// each side compares what its buffers hold with what must be there, and wipes them.
package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// The values of Spec.Op.
const (
	OpWrite  = "write"
	OpRead   = "read"
	OpSend   = "send"
	OpAtomic = "atomic"
	OpStream = "stream"
)

// The values of Spec.Key.
const (
	KeyGather = "gather"
	KeyXTS    = "xts"
	KeyCRC32C = "crc32c"
)

// Ops and Keys list the values above.
var (
	Ops  = []string{OpWrite, OpRead, OpSend, OpAtomic, OpStream}
	Keys = []string{KeyGather, KeyXTS, KeyCRC32C}
)

// These bound what a client can make a server allocate.
const (
	maxSize        = 1 << 30
	maxMemory      = 8 << 30
	maxConnections = 256
	maxQPs         = 2_000_000
	maxActive      = 16384
)

const (
	atomicSize = 8
	xtsBlock   = 4096
)

// ErrMismatch is data that did not arrive as it was sent.
var ErrMismatch = errors.New("wrong data")

// A Spec describes one measurement.
type Spec struct {
	Op       string
	Size     int
	Latency  bool
	Duration time.Duration
	Heap     bool   // register Go memory, in place of allocating
	Key      string // a kind of key that the data passes through at its source
	// WorkingSet is the memory that messages take turns in. By default they reuse one buffer.
	WorkingSet  int
	Connections int // each has its own goroutine, queues and memory; 1 by default
	Pooled      bool
	// QPs, if set, is a number of connections that take turns, Active at a time.
	QPs, Active int
}

// A Result is what a measurement found. Only completed work counts.
type Result struct {
	Op          string  `json:"op"`
	Link        string  `json:"link"` // on a kernel adapter, its name
	Size        int     `json:"size"`
	BytesPerSec float64 `json:"bytes_per_sec"`
	OpsPerSec   float64 `json:"ops_per_sec"`
	Verified    bool    `json:"verified"`
	*Latency
	*Footprint
}

// Latency is half a round trip for sends, writes and streams, and otherwise a whole one.
type Latency struct {
	P50 int64 `json:"p50_ns"`
	P99 int64 `json:"p99_ns"`
}

// A Footprint is the cost of many QPs. Its sizes are the larger process's peaks.
type Footprint struct {
	RSSBytes       int     `json:"rss_bytes"`
	PoolBytes      int     `json:"pool_bytes"`
	ConnectsPerSec float64 `json:"connects_per_sec"`
}

// Check refuses a Spec that makes no sense. It speaks in the command's flags.
func (s *Spec) Check() error {
	streams, many := s.Op == OpStream, s.QPs > 0
	for _, rule := range []struct {
		broken bool
		text   string
	}{
		{!slices.Contains(Ops, s.Op), fmt.Sprintf("unknown --op %q", s.Op)},
		{s.Key != "" && !slices.Contains(Keys, s.Key), fmt.Sprintf("unknown --key %q", s.Key)},
		{s.Duration <= 0, "--seconds must be above 0"},
		{s.Size < 0 || s.Size > maxSize, "--size must be from 0 to 1 GiB"},
		{s.Connections < 0 || s.Connections > maxConnections, fmt.Sprintf("--connections must be from 1 to %d", maxConnections)},
		{s.QPs < 0 || s.QPs > maxQPs, fmt.Sprintf("--qps must be from 1 to %d", maxQPs)},
		{!many && s.Active != 0, "--active needs --qps"},
		{many && (s.Active < 1 || s.Active > min(s.QPs, maxActive)), fmt.Sprintf("--active must be from 1 to %d", min(s.QPs, maxActive))},
		{s.WorkingSet != 0 && s.WorkingSet < s.Size, "--working-set must be at least --size"},
		{max(s.Size, s.WorkingSet) > maxMemory/max(1, s.Connections, s.Active), "the buffers would take more than 8 GiB"},
		{s.Op == OpAtomic && s.Size != atomicSize, "an atomic's --size is 8"},
		{s.Op == OpAtomic && s.WorkingSet != 0, "--working-set does not go with --op atomic"},
		{streams && s.Size == 0, "--op stream needs a --size above 0"},
		{streams && s.Pooled, "--queues pooled does not go with --op stream"},
		{s.Key != "" && (streams || s.Op == OpAtomic), "--key needs --op write, read or send"},
		{s.Key != "" && s.Size == 0, "--key needs a --size above 0"},
		{s.Key == KeyXTS && s.Size%xtsBlock != 0, "--key xts needs a --size that is a multiple of 4096"},
		{many && (streams || s.Latency || s.Key != "" || s.WorkingSet != 0 || s.Connections > 1),
			"--qps does not go with --op stream, --latency, --key, --working-set or --connections"},
	} {
		if rule.broken {
			return errors.New(rule.text)
		}
	}
	return nil
}

// pingPong reports whether the server answers each message with one of its own.
func (s *Spec) pingPong() bool { return s.Latency && s.Op != OpRead && s.Op != OpAtomic }

func (s *Spec) lanes() int { return cmp.Or(s.Connections, 1) }
