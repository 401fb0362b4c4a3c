package cache

import "testing"

func TestMap(t *testing.T) {
	var c Map[int, int]
	for i := range 2 * Limit {
		c.Add(i, i)
		if v, ok := c.Get(i); !ok || v != i || c.Add(i, -1) != i {
			t.Fatalf("key %d has %d, %v", i, v, ok)
		}
	}
	if len(c.m) != Limit {
		t.Errorf("%d entries, want %d", len(c.m), Limit)
	}
	c.DeleteFunc(func(k, _ int) bool { return k != 2*Limit-1 })
	if len(c.m) != 1 {
		t.Errorf("%d entries, want 1", len(c.m))
	}
}
