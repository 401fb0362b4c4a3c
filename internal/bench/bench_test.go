package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantErr(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

func open(t *testing.T, link string) (*verbena.Device, string) {
	addr := Loopback()
	dev := must(Setup{Device: verbena.Software, Link: link, Addr: addr}.Open())
	t.Cleanup(func() { wantErr(t, dev.Close(), nil) })
	return dev, netip.AddrPortFrom(addr, 0).String()
}

// connect returns a client, and the channel of its server's outcome.
func connect(t *testing.T, link string) (*Client, *Server, <-chan error) {
	dev, address := open(t, link)
	server, served := must(Listen(dev, address)), make(chan error, 1)
	address = server.Addr().String()
	go func() { served <- server.Serve(t.Context()) }()
	if link != LinkSelf {
		dev, _ = open(t, link)
	}
	return must(Dial(t.Context(), dev, address)), server, served
}

// carrying are measurements in which every message has bytes to check.
var carrying = []Spec{
	{Op: OpWrite, Size: 64 << 10},
	{Op: OpWrite, Size: 8, Heap: true, Pooled: true},
	{Op: OpWrite, Size: 1001, Latency: true},
	{Op: OpWrite, Size: 7, Latency: true},
	{Op: OpRead, Size: 5000, WorkingSet: 1 << 20},
	{Op: OpRead, Size: 8, Latency: true, Heap: true},
	{Op: OpSend, Size: 8},
	{Op: OpSend, Size: 100_000, Heap: true},
	{Op: OpSend, Size: 8, Latency: true},
	{Op: OpStream, Size: 128 << 10},
	{Op: OpStream, Size: 9, Latency: true},
	{Op: OpRead, Size: 8192, Key: KeyXTS},
	{Op: OpWrite, Size: 4096, Key: KeyXTS, Latency: true},
	{Op: OpRead, Size: 1000, Key: KeyCRC32C},
	{Op: OpSend, Size: 1000, Key: KeyCRC32C},
	{Op: OpRead, Size: 4096, Key: KeyGather},
	{Op: OpWrite, Size: 1000, Key: KeyGather, WorkingSet: 8000},
	{Op: OpRead, Size: 100, QPs: 20, Active: 3},
	{Op: OpSend, Size: 100, QPs: 20, Active: 3, Pooled: true},
}

var others = []Spec{
	{Op: OpWrite}, {Op: OpRead}, {Op: OpSend}, {Op: OpSend, Latency: true}, {Op: OpWrite, Latency: true},
	{Op: OpAtomic, Size: 8}, {Op: OpAtomic, Size: 8, Latency: true},
	{Op: OpSend, Size: 9 << 20},
	{Op: OpSend, Size: 4096, Connections: 2},
	{Op: OpWrite, Size: 4096, QPs: 100, Active: 8, Pooled: true},
	{Op: OpAtomic, Size: 8, QPs: 5, Active: 5},
}

func TestEveryMeasurement(t *testing.T) {
	for _, link := range []string{"shm", "udp", LinkSelf} {
		t.Run(link, func(t *testing.T) {
			client, _, served := connect(t, link)
			for _, spec := range slices.Concat(carrying, others) {
				spec.Duration = 2 * time.Millisecond
				r, err := client.Run(t.Context(), spec)
				if err != nil {
					t.Fatalf("%+v: %v", spec, err)
				}
				if !r.Verified || r.Link != link || r.Op != spec.Op || r.Size != spec.Size || r.OpsPerSec <= 0 ||
					(r.BytesPerSec > 0) != (spec.Size > 0) || (r.Latency != nil) != spec.Latency || (r.Footprint != nil) != (spec.QPs > 0) {
					t.Errorf("%+v gave %s", spec, must(json.Marshal(r)))
				}
				if r.Latency != nil && (r.P50 <= 0 || r.P99 < r.P50) || r.Footprint != nil && (r.PoolBytes == 0 && spec.Pooled || r.ConnectsPerSec <= 0) {
					t.Errorf("%+v gave %s", spec, must(json.Marshal(r)))
				}
			}
			wantErr(t, errors.Join(client.Close(), <-served), nil)
		})
	}
}

// pair opens both sides of a run, without a control connection.
func pair(t *testing.T, spec Spec, serverSeed uint64) (client, server *run) {
	dev, address := open(t, LinkSelf)
	client, server = must(newRun(dev, spec, 1)), must(newRun(dev, spec, serverSeed))
	t.Cleanup(client.close)
	t.Cleanup(server.close)
	addr := netip.MustParseAddrPort(address).Addr()
	client.server = netip.AddrPortFrom(addr, must(server.listen(addr)))
	wantErr(t, inParallel(t.Context(), 2, func(ctx context.Context, i int) error { return []*run{client, server}[i].open(ctx) }), nil)
	return client, server
}

func oneRound(ctx context.Context, client, server *run) (count uint64, err error) {
	err = inParallel(ctx, 2, func(ctx context.Context, i int) (err error) {
		if i == 0 {
			return server.lanes[0].follow(ctx)
		}
		count, _, err = client.lanes[0].lead(ctx, pace{time: time.Microsecond, samples: new(histogram)})
		return err
	})
	return count, err
}

func checkBoth(client, server *run, count uint64) error {
	return errors.Join(client.check([]uint64{count}), server.check([]uint64{count}))
}

func TestOtherDataFails(t *testing.T) {
	defer func(was time.Duration) { patience = was }(patience)
	patience = 0
	for _, spec := range carrying {
		client, server := pair(t, spec, 2)
		count, err := oneRound(t.Context(), client, server)
		if err == nil {
			err = checkBoth(client, server, count)
		}
		if !errors.Is(err, ErrMismatch) {
			t.Errorf("%+v: got %v", spec, err)
		}
	}
}

func TestDamageFails(t *testing.T) {
	// Each returns the number of messages to claim.
	damages := map[string]func(target, earlier []byte, count uint64) uint64{
		"missing":     func(target, _ []byte, n uint64) uint64 { clear(target); return n },
		"stale":       func(target, earlier []byte, n uint64) uint64 { copy(target, earlier); return n },
		"flipped bit": func(target, _ []byte, n uint64) uint64 { target[6] ^= 1; return n },
		"overcounted": func(_, _ []byte, n uint64) uint64 { return n + 1 },
	}
	for name, damage := range damages {
		for _, spec := range []Spec{
			{Op: OpWrite, Size: 5000}, {Op: OpWrite, Size: 100, Latency: true}, {Op: OpRead, Size: 5000}, {Op: OpSend, Size: 5000},
			{Op: OpAtomic, Size: 8}, {Op: OpRead, Size: 4096, Key: KeyXTS}, {Op: OpStream, Size: 5000, Latency: true},
		} {
			t.Run(fmt.Sprint(name, " ", spec.Op), func(t *testing.T) {
				client, server := pair(t, spec, 1)
				receiver := server
				if spec.Op == OpRead {
					receiver = client
				}
				var target []byte
				switch l := receiver.lanes[0].(type) {
				case *flow:
					target = l.targetData
				case *pipe:
					target = l.target
				}
				count := must(oneRound(t.Context(), client, server))
				earlier := slices.Clone(target)
				wantErr(t, checkBoth(client, server, count), nil)
				count = damage(target, earlier, must(oneRound(t.Context(), client, server)))
				wantErr(t, receiver.check([]uint64{count}), ErrMismatch)
			})
		}
	}
}

func TestSwarmReadsItsWritesBack(t *testing.T) {
	client, server := pair(t, Spec{Op: OpWrite, Size: 100, QPs: 2, Active: 1}, 1)
	s := client.lanes[0].(*swarm)
	wantErr(t, s.begin(), nil)
	for done := []verbena.Completion(nil); len(done) == 0; {
		done = must(s.poll(t.Context()))
	}
	if got := server.lanes[0].(*swarm).place(0).Bytes(); !slices.Equal(got, s.message(0).Bytes()) {
		t.Errorf("the server has % x", got)
	}
	s.place(0).Bytes()[99] ^= 1
	wantErr(t, s.end(0), ErrMismatch)
}

func TestLostServerEndsTheRun(t *testing.T) {
	for _, spec := range []Spec{{Op: OpWrite, Size: 4096}, {Op: OpSend, Size: 8, Latency: true}, {Op: OpStream, Size: 4096}} {
		client, server, served := connect(t, "shm")
		spec.Duration = time.Hour
		time.AfterFunc(30*time.Millisecond, func() { server.pd.Device().Close() })
		if r, err := client.Run(t.Context(), spec); err == nil || r.Verified || <-served == nil {
			t.Errorf("%+v gave %+v, %v", spec, r, err)
		}
		wantErr(t, client.Close(), nil)
	}
}

func TestLayout(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := newLayout(rapid.IntRange(0, 300).Draw(t, "size"), rapid.IntRange(1, 5).Draw(t, "slots"), rapid.IntRange(0, 2000).Draw(t, "memory"))
		for c := l.at(0); c.n < 200; l.advance(&c) {
			replaced := l.at(c.n + uint64(l.slots))
			if c != l.at(c.n) || c.to+l.size > l.targetLen() || c.from()+l.size > l.sourceLen() || c.from()%8 != 0 ||
				replaced.to != c.to || replaced.from() == c.from() {
				t.Fatalf("%+v puts a message at %+v", l, c)
			}
		}
	})
}

func TestPercentiles(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		samples := rapid.SliceOfN(rapid.Int64Range(0, int64(time.Hour)), 1, 200).Draw(t, "samples")
		var h histogram
		for _, s := range samples {
			h.add(time.Duration(s))
		}
		slices.Sort(samples)
		for _, p := range []int{50, 99} {
			got, want := int64(h.percentile(uint64(p))), samples[(len(samples)*p+99)/100-1]
			if got > want || want-got > want>>precision {
				t.Errorf("p%d is %d, want %d", p, got, want)
			}
		}
	})
}

func FuzzMessage(f *testing.F) {
	for _, spec := range slices.Concat(carrying, others) {
		spec.Duration = 1
		f.Add(must(json.Marshal(message{Step: stepStart, Spec: &spec})))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := parseMessage(b)
		if err != nil || m.Step != stepStart {
			return
		}
		flow := flow{spec: m.Spec}
		flow.plan(verbena.Limits{QueueDepth: 1 << 15})
		if n := flow.sourceLen(); n < m.Spec.Size || n > maxMemory+4096 {
			t.Errorf("%+v takes a buffer of %d bytes", m.Spec, n)
		}
	})
}
