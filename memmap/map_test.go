package memmap

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

const readWrite = verbena.RemoteRead | verbena.RemoteWrite

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

func wantErr(t interface {
	Helper()
	Errorf(string, ...any)
}, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

// pages returns memory that is aligned, and not registered.
func pages(n int) []byte {
	b := must(Alloc(n * PageSize))
	if err := Unregister(b); err != nil {
		panic(err)
	}
	return b
}

func part(b []byte, i, j int) []byte { return b[i*PageSize : j*PageSize] }

func register(t testing.TB, regions ...[]byte) {
	t.Helper()
	for _, r := range regions {
		wantErr(t, Register(r), nil)
		t.Cleanup(func() { _ = Unregister(r) })
	}
}

func openDevice(t testing.TB) *verbena.Device {
	dev := must(verbena.Open(verbena.Software))
	t.Cleanup(func() { dev.Close() })
	return dev
}

func openPD(t testing.TB) *verbena.PD { return must(openDevice(t).NewPD()) }

func open(t testing.TB, pd *verbena.PD, access verbena.Access, hooks *Hooks) *Map {
	m := must(Open(pd, access, hooks))
	t.Cleanup(func() { wantErr(t, m.Close(), nil) })
	return m
}

// A keyLog is hooks that number their keys, and note what they are asked.
type keyLog struct {
	Hooks
	next, failAt uint64
	out          map[uint64]bool
}

var errHook = errors.New("no key")

func newKeyLog(t testing.TB, put func(uint64)) *keyLog {
	l := &keyLog{out: map[uint64]bool{}}
	l.GetKey = func(*verbena.PD, []byte, verbena.Access) (uint64, error) {
		if l.next++; l.next == l.failAt {
			return 0, errHook
		}
		l.out[7<<32|l.next] = true
		return 7<<32 | l.next, nil
	}
	l.PutKey = func(value uint64) {
		if !l.out[value] {
			t.Errorf("key %#x came back, but was not out", value)
		}
		if delete(l.out, value); put != nil {
			put(value)
		}
	}
	return l
}

func TestKeysMoveData(t *testing.T) {
	p, ctx := verbenatest.NewPair(t, nil), t.Context()
	before, after := pages(2), pages(2)
	register(t, before)
	client, server := open(t, p.Client.PD, verbena.LocalWrite, nil), open(t, p.Server.PD, readWrite, nil)
	register(t, after)

	text := []byte("across a page")
	from, to := before[PageSize-5:][:len(text)], after[100:][:len(text)]
	copy(from, text)
	remote := must(server.Translate(to)).Remote()
	wantErr(t, p.Client.Conn.Write(ctx, must(client.Translate(from)), remote), nil)
	if !bytes.Equal(to, text) {
		t.Errorf("arrived %q", to)
	}

	wantErr(t, Unregister(after), nil)
	wantErr(t, errOf(server.Translate(to)), ErrNotRegistered)
	wantErr(t, p.Client.Conn.Write(ctx, must(client.Translate(from)), remote), verbena.StatusRemoteAccess)
}

func TestRefusals(t *testing.T) {
	m, b := open(t, openPD(t), 0, nil), pages(8)
	register(t, part(b, 1, 3), part(b, 3, 4), part(b, 5, 6))
	for name, c := range map[string]struct{ got, want error }{
		"odd address":         {Register(b[1 : PageSize+1]), ErrAlignment},
		"odd length":          {Register(b[:100]), verbena.ErrInvalid},
		"empty":               {errors.Join(Register(b[1:1]), Unregister(nil), errOf(m.Translate(nil))), nil},
		"overlap":             {Register(part(b, 0, 2)), ErrOverlap},
		"around":              {Register(part(b, 4, 7)), verbena.ErrBusy},
		"unregister odd":      {Unregister(b[PageSize : PageSize+1]), ErrAlignment},
		"cut the head":        {Unregister(part(b, 1, 2)), ErrPartial},
		"cut the tail":        {Unregister(part(b, 2, 4)), ErrPartial},
		"gap":                 {Unregister(part(b, 3, 6)), ErrNotRegistered},
		"unknown":             {Unregister(part(b, 7, 8)), ErrNotRegistered},
		"translate unknown":   {errOf(m.Translate(b[:1])), ErrNotRegistered},
		"two regions":         {errOf(m.Translate(b[3*PageSize-1 : 3*PageSize+1])), ErrCrossesRegion},
		"past the end":        {errOf(m.Translate(b[3*PageSize : 4*PageSize+1])), ErrCrossesRegion},
		"zero-based":          {errOf(Open(m.shared.pd, verbena.ZeroBased, nil)), verbena.ErrInvalid},
		"allocate nothing":    {errOf(Alloc(0)), verbena.ErrInvalid},
		"nothing has changed": {errors.Join(errOf(m.Translate(part(b, 1, 3))), errOf(m.Translate(part(b, 3, 4)))), nil},
	} {
		t.Run(name, func(t *testing.T) { wantErr(t, c.got, c.want) })
	}
	wantErr(t, Unregister(part(b, 1, 4)), nil)
	wantErr(t, errOf(m.Translate(part(b, 3, 4))), ErrNotRegistered)
}

func TestMapsAreShared(t *testing.T) {
	pd, b := openPD(t), pages(1)
	register(t, b)
	first, second := open(t, pd, verbena.RemoteWrite, nil), open(t, pd, verbena.RemoteWrite|verbena.LocalWrite, &Hooks{})
	span := must(first.Translate(b))
	if must(second.Translate(b)) != span || must(open(t, pd, 0, nil).Translate(b)).Key() == span.Key() {
		t.Error("maps must share registrations exactly when their rights are the same")
	}
	wantErr(t, errOf(Open(pd, verbena.RemoteWrite, &newKeyLog(t, nil).Hooks)), ErrHooksDiffer)

	wantErr(t, errors.Join(first.Close(), first.Close(), (*Map)(nil).Close()), nil)
	wantErr(t, errOf(first.Translate(b)), verbena.ErrClosed)
	if span.Bytes() == nil {
		t.Error("the registration ended while a handle was open")
	}
	if wantErr(t, second.Close(), nil); span.Bytes() != nil {
		t.Error("the registration outlived the last handle")
	}
}

func TestEffectiveRights(t *testing.T) {
	if got := effective(verbena.RemoteRead, "InfiniBand"); got != verbena.RemoteRead|verbena.RelaxedOrdering {
		t.Errorf("on InfiniBand: %v", got)
	}
	if got := effective(0, "iWARP"); got != verbena.RemoteWrite|verbena.LocalWrite|verbena.RelaxedOrdering {
		t.Errorf("on iWARP: %v", got)
	}
}

func TestHooksGetEveryKeyBack(t *testing.T) {
	var order []string
	note := func(name string) *keyLog {
		return newKeyLog(t, func(v uint64) { order = append(order, fmt.Sprint(name, uint32(v))) })
	}
	pd, b, older, newer := openPD(t), pages(4), note("old"), note("new")
	m, _ := open(t, pd, 0, &older.Hooks), open(t, pd, readWrite, &newer.Hooks)
	register(t, part(b, 0, 1), part(b, 1, 2), part(b, 2, 3))

	span := must(m.Translate(b[PageSize+8 : PageSize+24]))
	if want := (verbena.Remote{Addr: addrOf(b) + PageSize + 8, Len: 16, Key: 2}); span.Key() != 2 || span.Remote() != want {
		t.Errorf("key %d and %+v, want %+v", span.Key(), span.Remote(), want)
	}
	wantErr(t, errOf(m.Translate(part(b, 3, 4))), ErrNotRegistered)
	wantErr(t, errOf(m.Translate(part(b, 0, 2))), ErrCrossesRegion)

	wantErr(t, errors.Join(Unregister(part(b, 0, 2)), m.Close()), nil)
	if want := []string{"new1", "old1", "new2", "old2", "old3"}; !slices.Equal(order, want) {
		t.Errorf("keys came back as %v, want %v", order, want)
	}
}

func TestEqualValuesJoinRegions(t *testing.T) {
	b := pages(4)
	m := open(t, openPD(t), 0, &Hooks{GetKey: func(*verbena.PD, []byte, verbena.Access) (uint64, error) { return 9, nil }})
	register(t, part(b, 0, 1), part(b, 1, 2), part(b, 2, 3))
	if got := must(m.Translate(b[5 : 3*PageSize])); got != verbena.KeySpan(9, addrOf(b)+5, 3*PageSize-5) {
		t.Errorf("got %+v", got)
	}
	wantErr(t, errOf(m.Translate(b)), ErrCrossesRegion)
}

func TestFailuresAreUndone(t *testing.T) {
	pd, b, good, bad := openPD(t), pages(3), newKeyLog(t, nil), newKeyLog(t, nil)
	register(t, part(b, 0, 1), part(b, 1, 2))
	m := open(t, pd, 0, &good.Hooks)

	bad.failAt = 2
	if wantErr(t, errOf(Open(pd, readWrite, &bad.Hooks)), errHook); len(bad.out) != 0 {
		t.Errorf("a failed Open kept keys %v", bad.out)
	}
	open(t, pd, readWrite, &bad.Hooks)
	bad.failAt = bad.next + 1
	if wantErr(t, Register(part(b, 2, 3)), errHook); len(good.out) != 2 {
		t.Errorf("a failed Register left keys %v", good.out)
	}
	wantErr(t, errOf(m.Translate(part(b, 2, 3))), ErrNotRegistered)
	register(t, part(b, 2, 3))
}

func TestClosedPDStopsNobodyElse(t *testing.T) {
	pd, b := openPD(t), pages(1)
	dead, live := open(t, pd, 0, nil), open(t, openPD(t), 0, nil)
	pd.Close()
	register(t, b)
	wantErr(t, errOf(dead.Translate(b)), verbena.ErrClosed)
	wantErr(t, errOf(live.Translate(b)), nil)
}

// The arena is large enough for regions that cover whole leaves.
func TestAgainstModel(t *testing.T) {
	const unit, units = 160, 24
	m, arena := open(t, openPD(t), 0, nil), pages(unit*units)
	rapid.Check(t, func(t *rapid.T) {
		var regions [][2]int
		defer func() {
			for _, r := range regions {
				wantErr(t, Unregister(arena[r[0]:r[1]]), nil)
			}
		}()
		draw := func(t *rapid.T, step int) (int, int) {
			i := rapid.IntRange(0, len(arena)/step-1).Draw(t, "start")
			return i * step, rapid.IntRange(i+1, len(arena)/step).Draw(t, "end") * step
		}
		t.Repeat(map[string]func(*rapid.T){
			"register": func(t *rapid.T) {
				i, j := draw(t, unit*PageSize)
				if slices.ContainsFunc(regions, func(r [2]int) bool { return r[0] < j && i < r[1] }) {
					wantErr(t, Register(arena[i:j]), ErrOverlap)
					return
				}
				wantErr(t, Register(arena[i:j]), nil)
				regions = append(regions, [2]int{i, j})
			},
			"unregister": func(t *rapid.T) {
				if len(regions) == 0 {
					t.Skip()
				}
				n := rapid.IntRange(0, len(regions)-1).Draw(t, "region")
				wantErr(t, Unregister(arena[regions[n][0]:regions[n][1]]), nil)
				regions = slices.Delete(regions, n, n+1)
			},
			"translate": func(t *rapid.T) {
				i, j := draw(t, rapid.SampledFrom([]int{1, unit * PageSize}).Draw(t, "step"))
				span, err := m.Translate(arena[i:j])
				switch n := slices.IndexFunc(regions, func(r [2]int) bool { return r[0] <= i && i < r[1] }); {
				case n < 0:
					wantErr(t, err, ErrNotRegistered)
				case j > regions[n][1]:
					wantErr(t, err, ErrCrossesRegion)
				case err != nil || span.Len() != j-i || &span.Bytes()[0] != &arena[i]:
					t.Errorf("translated [%d:%d] as %+v, %v", i, j, span, err)
				}
			},
		})
	})
}

func TestTranslateWhileRegionsComeAndGo(t *testing.T) {
	m, b := open(t, openPD(t), 0, nil), pages(2)
	steady, changing := part(b, 0, 1), part(b, 1, 2)
	register(t, steady)
	want := must(m.Translate(steady))
	var stop atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for !stop.Load() {
			if got, err := m.Translate(steady); got != want {
				t.Errorf("the steady region became %+v, %v", got, err)
				return
			}
			if got, err := m.Translate(changing); err == nil && got.Addr() != addrOf(changing) {
				t.Errorf("the changing region is at %#x", got.Addr())
				return
			}
		}
	})
	for range 2000 {
		wantErr(t, errors.Join(Register(changing), Unregister(changing)), nil)
	}
	stop.Store(true)
	wg.Wait()
}

func TestTranslateAllocatesNothing(t *testing.T) {
	m, b := open(t, openPD(t), 0, nil), pages(2)
	register(t, part(b, 0, 1))
	if n := testing.AllocsPerRun(100, func() {
		for _, buf := range [...][]byte{b[:8], b, b[PageSize:]} {
			_, _ = m.Translate(buf)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// BenchmarkTranslate looks up random slices of 10,000 regions.
func BenchmarkTranslate(b *testing.B) {
	const regions, each = 10_000, 4
	m, arena := open(b, openPD(b), readWrite, nil), pages(regions*each)
	for i := range regions {
		register(b, part(arena, i*each, (i+1)*each))
	}
	var offsets [1 << 16]int32
	random := rand.New(rand.NewPCG(1, 2))
	for i := range offsets {
		offsets[i] = random.Int32N(int32(len(arena)/64)) * 64
	}
	b.ReportAllocs()
	for i := uint16(0); b.Loop(); i++ {
		if span, err := m.Translate(arena[offsets[i]:][:64]); err != nil || span.Len() != 64 {
			b.Fatal(span, err)
		}
	}
}
