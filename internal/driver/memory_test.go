package driver

import (
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"
)

func TestMemoryIsReleasedOnceAfterItsLastUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 200 {
			var m Memory
			var users, releases atomic.Int32
			m.Init(nil, func() {
				if users.Load() != 0 {
					t.Error("released while in use")
				}
				releases.Add(1)
			})
			var wg sync.WaitGroup
			for range 4 {
				wg.Go(func() {
					for i := 0; i < 50 && m.Hold(); i++ {
						users.Add(1)
						users.Add(-1)
						m.Drop()
					}
				})
				wg.Go(func() { m.Close() })
			}
			wg.Wait()
			synctest.Wait()
			if releases.Load() != 1 || m.Hold() || m.Busy() || !m.Closed() {
				t.Fatalf("%d releases, busy %v", releases.Load(), m.Busy())
			}
		}
	})
}

// A memory is busy exactly while a request that has not retired names it.
func TestHoldsAgainstAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var h Holds
		mems := []*Memory{nil, {}, {}, {}}
		next := rapid.SampledFrom([]uint32{0, math.MaxUint32 - 5}).Draw(t, "first")
		var outstanding [][]*Memory
		t.Repeat(map[string]func(*rapid.T){
			"post": func(t *rapid.T) {
				used := rapid.SliceOfN(rapid.SampledFrom(mems), 1, 3).Draw(t, "used")
				spans := make([]Span, len(used))
				for i, m := range used {
					spans[i].Mem = m
				}
				if !h.AddSpans(&spans[0], spans[1:], next) {
					t.Fatal("open memory was refused")
				}
				outstanding = append(outstanding, used)
				next++
			},
			"retire": func(t *rapid.T) {
				outstanding = outstanding[rapid.IntRange(0, len(outstanding)).Draw(t, "n"):]
				h.Retire(next - uint32(len(outstanding)))
			},
			"clear": func(*rapid.T) {
				outstanding = nil
				h.Clear()
			},
			"": func(t *rapid.T) {
				for i, m := range mems[1:] {
					if want := slices.Contains(slices.Concat(outstanding...), m); m.Busy() != want {
						t.Fatalf("memory %d: busy is %v", i, m.Busy())
					}
				}
			},
		})
	})
}

func TestHoldsRefuseClosedMemory(t *testing.T) {
	var m Memory
	var h Holds
	released := make(chan struct{})
	m.Init(nil, func() { close(released) })
	if !h.Add(&m, 0) || m.Close() {
		t.Fatal("the memory was not held")
	}
	if h.Add(&m, 1) || new(Holds).Add(&m, 0) {
		t.Error("closed memory was held again")
	}
	h.Retire(1)
	<-released
}

type fixedProvider struct {
	Provider
	name string
	err  error
}

func (p fixedProvider) List() ([]Listing, error) {
	if p.err != nil {
		return nil, p.err
	}
	return []Listing{{Name: p.name, Active: true}}, nil
}

func TestRegistry(t *testing.T) {
	missing, working := errors.New("library is missing"), fixedProvider{name: "card0"}
	defer Register("broken", fixedProvider{err: missing})()
	remove := Register("working", working)
	want := []Listing{{Name: "broken", Problem: missing}, {Name: "card0", Active: true, Provider: working}}
	if got := List(); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
	remove()
	if got := List(); !slices.Equal(got, want[:1]) {
		t.Errorf("after removal, got %+v", got)
	}
}
