//go:build !amd64 || purego

package xts

type engine struct{ portable }

func paths() []path { return []path{pathPortable} }

func newEngine(dataKey, tweakKey []byte, _ path) (*engine, error) {
	e := new(engine)
	return e, e.init(dataKey, tweakKey)
}
